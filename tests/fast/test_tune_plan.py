"""Which candidates `draftgate tune` tries, and which of their points it prunes."""

from functools import partial
from statistics import median

import pytest

from app.config import load_deployment
from app.config.export import standalone, with_drafter, with_engine
from app.measure.tune import sweep as sweeping
from app.measure.tune.candidates import CandidatePlanner
from app.measure.tune.results import Figures
from app.speculation.policy import k_values_up_to
from app.utils import hardware
from benchmarks.adaptive.sweeps import read_sweeps
from drafters.fit.check import Report
from drafters.fit.rocm_attention import AITER, BACKENDS, TRITON
from tests.support import shared_data


def plan(*argv, given=(), tokens=None, gpu=False):
    base = standalone(load_deployment(list(map(str, argv)), {}))
    base = with_drafter(base, method=base.drafter.method or "none")
    return CandidatePlanner(base, {}, tokens, partial(k_values_up_to, graphs=gpu), gpu).candidates(
        given
    )


@pytest.fixture
def unchecked(monkeypatch):
    def check(deployment, _):
        return Report(deployment.model, None, deployment.drafter.method)

    for module in ("tune.candidates", "launch.fit"):
        monkeypatch.setattr(f"app.measure.{module}.check_fit", check)


@pytest.mark.usefixtures("unchecked")
def test_by_default_they_are_the_presets_and_ngram_on_the_operators_engine():
    found = plan("google/gemma-4-26B-A4B-it")
    methods = [one.deployment.drafter.method for one in found]
    assert methods == ["gemma4-mtp", "eagle3", "dflash", "ngram"]
    engines = [one.deployment.engine for one in found]
    assert engines == [{}, {}, {"attention_backend": "TRITON_ATTN"}, {}]
    assert found[0].tokens == [1, 2, 3, 4, 5, 6, "auto"]


@pytest.mark.usefixtures("unchecked")
def test_the_deployments_own_drafter_comes_first_as_it_stands_and_is_then_swept_once():
    found = plan("--preset=qwen3-8b-dspark")
    methods = [one.deployment.drafter.method for one in found]
    assert (methods[:2], methods.count("dspark")) == (["dspark"] * 2, 2)
    assert (found[0].name, found[0].tokens) == ("your deployment", [7])


@pytest.mark.parametrize(
    ("drafter", "aiter", "chosen"),
    [("eagle3", "0", TRITON), ("eagle3", "1", AITER), ("dspark", "1", TRITON)],
)
def test_on_rocm_the_other_attention_backends_are_tried(
    checkpoints, monkeypatch, write, drafter, aiter, chosen
):
    monkeypatch.setattr("drafters.releases.installed_platform", lambda: "rocm")
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", aiter)
    line = [checkpoints / "qwen3", "--spec-model", checkpoints / drafter, "--spec-method", drafter]
    found = plan(*line, gpu=True)
    backends = {one.deployment.engine.get("attention_backend") for one in found}
    assert backends == {None, *BACKENDS} - {chosen}
    assert all(one.status != "unfit" for one in found if one.deployment.engine)
    own = plan(*line, "--config", write(f"engine: {{attention_backend: {TRITON}}}"), gpu=True)
    assert {one.deployment.engine["attention_backend"] for one in own} == {TRITON}


@pytest.mark.parametrize(("platform", "verification"), [("cuda", "block"), ("cpu", None)])
def test_probabilistic_drafts_get_block_verification_where_it_runs(
    checkpoints, monkeypatch, platform, verification
):
    monkeypatch.setattr("drafters.releases.installed_platform", lambda: platform)
    base = load_deployment(
        [
            str(checkpoints / "qwen3"),
            "--spec-method=eagle3",
            f"--spec-model={checkpoints / 'eagle3'}",
        ],
        {},
    )
    found = CandidatePlanner(standalone(base), {}, None, k_values_up_to, samples=True).candidates(
        []
    )
    options = found[-1].deployment.drafter.options
    assert (found[-1].status, options["draft_sample_method"]) == ("waiting", "probabilistic")
    assert options.get("rejection_sample_method") == verification


def test_a_candidate_can_vary_options_of_the_engine_and_of_the_drafter(checkpoints):
    text = 'NGRAM,Block-Size=64,prompt_lookup_max=3, hf_overrides={"a":1,"b":2}'
    (one, plain) = plan(checkpoints / "qwen3", given=[text, text, "none", "none,block_size=64"])
    assert one.deployment.engine == {"block_size": 64, "hf_overrides": {"a": 1, "b": 2}}
    assert one.deployment.drafter.options["prompt_lookup_max"] == 3
    assert (plain.name, plain.tokens) == ("none block_size=64", [0])


def test_the_check_weeds_out_a_misfit_and_sets_the_max_k(checkpoints, edited):
    given = [f"eagle3:{edited('eagle3', hidden_size=4096)}", f"dflash:{checkpoints / 'dflash'}"]
    misfit, block = plan(checkpoints / "qwen3", given=given)
    assert (misfit.status, "4096" in misfit.reason) == ("unfit", True)
    assert block.tokens == [1, 2, 3, "auto"]


def test_where_k_cannot_move_each_value_gets_an_engine(checkpoints):
    given = ["ngram,pipeline_parallel_size=2"]
    found = plan(checkpoints / "qwen3", given=given, tokens=[4, 2])
    assert [one.tokens for one in found] == [[2], [4]]
    assert [one.deployment.drafter.num_speculative_tokens for one in found] == [2, 4]


def test_a_k_above_what_can_be_steered_gets_an_engine(checkpoints):
    flags = ["--spec-method=ngram", "--spec-tokens=200", "--spec-lookup=off"]
    own, steered, *fixed = plan(checkpoints / "qwen3", *flags, given=["ngram"])
    assert steered.deployment.drafter.max_speculative_tokens <= 128
    assert own.tokens == fixed[-1].tokens == [200]


def test_on_a_gpu_a_k_without_graphs_gets_an_engine(checkpoints):
    found = plan(checkpoints / "qwen3", given=["ngram"], tokens=range(1, 8), gpu=True)
    assert [one.tokens for one in found] == [[1, 2, 3, 5, 7, "auto"], [4], [6]]


@pytest.mark.parametrize(
    ("gpu", "flags", "tried"),
    [(True, [], [("waiting", [3])]), (True, ["--enable-lora"], [("unfit", [])]), (False, [], [])],
)
def test_adaptive_verification_is_tried_on_a_gpu(checkpoints, monkeypatch, gpu, flags, tried):
    monkeypatch.setattr("drafters.releases.installed_platform", lambda: "rocm" if gpu else "cpu")
    base = standalone(load_deployment([str(checkpoints / "qwen3")], {}))
    base = with_drafter(base, method="eagle3", model=str(checkpoints / "eagle3"))
    base = with_engine(base, {"enable_lora": True} if flags else {})
    found = CandidatePlanner(base, {}, None, partial(k_values_up_to, graphs=gpu), gpu).candidates(
        []
    )
    adaptive = [
        one for one in found if "enable_adaptive_verification" in one.deployment.drafter.options
    ]
    assert [(one.status, one.tokens) for one in adaptive] == tried
    assert all("adaptive verification" in one.name and not one.lookup_to_try for one in adaptive)


def test_suffix_is_measured_and_written_with_its_corpus(checkpoints):
    (suffix,) = plan(checkpoints / "qwen3", given=["suffix"])
    assert "suffix_decoding_max_cached_requests" not in suffix.deployment.drafter.options


def figures(speed, waiting=0.0):
    times = dict.fromkeys(Figures.model_fields, 1 / speed)
    return Figures(**times | {"tokens_per_second": speed, "waiting_share": waiting})


def test_prefill_is_no_part_of_a_steps_cost():
    accepted = [0.8, 0.6, 0.4, 0.2, 0.1]

    def true(k):
        seconds = 1 + (1 + k / 4) / (1 + sum(accepted[:k]))
        return figures(1 / seconds, 1 / seconds)

    predicted = sweeping.predict(3, {1: true(1), 5: true(5)}, accepted)
    assert predicted.tokens_per_second == pytest.approx(true(3).tokens_per_second)


def predicted(sweep, speeds, measured, tokens):
    known, above = {k: figures(speeds[k]) for k in measured}, min(k for k in measured if k > tokens)
    return sweeping.predict(tokens, known, sweep.survival[above]).tokens_per_second


def test_on_the_published_sweeps_the_prediction_is_close_and_pruning_keeps_the_best():
    errors, losses = [], []
    for sweep in read_sweeps(shared_data("mi300x_sweeps.csv")):
        speeds = {k: (1 + sum(sweep.survival[k])) / sweep.costs[k] for k in sweep.costs if k}
        low, *between, high = sorted(speeds)
        predictions = {k: predicted(sweep, speeds, [low, high], k) for k in between}
        errors += [abs(predictions[k] / speeds[k] - 1) for k in between]
        measured = [low, high]
        while True:
            best = max(speeds[k] for k in measured)
            left = {k: predicted(sweep, speeds, measured, k) for k in between if k not in measured}
            unpruned = [k for k in left if left[k] > best * (1 - sweeping._PRUNE_MARGIN)]
            if not unpruned:
                break
            measured += sorted(unpruned, key=left.get)[-sweeping._NEW_IN_A_ROUND :]
        losses.append(1 - best / max(speeds.values()))
    assert median(errors) < 0.035
    assert max(losses) == 0


def test_the_hardware_names_each_gpu(tmp_path):
    files = {
        "proc/cpuinfo": "model\t: 1\nmodel name\t: EPYC 9654\n",
        "sys/bus/pci/drivers/amdgpu/0000:05:00.0/product_name": "AMD Instinct MI300X\n",
        "sys/bus/pci/drivers/amdgpu/0000:26:00.0/device": "0x74a1\n",
        "proc/driver/nvidia/gpus/0000:01:00.0/information": "Model: \t NVIDIA H100\nIRQ: 5\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = hardware.describe(tmp_path)
    assert found["cpu"] == "EPYC 9654"
    assert found["gpus"] == ["AMD Instinct MI300X", "AMD GPU 0x74a1", "NVIDIA H100"]
