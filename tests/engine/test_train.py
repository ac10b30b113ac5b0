"""`train` on tiny models, for each method, with the result in stock vLLM."""

import json
import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from app.training.environment import trainer_python
from app.training.folder import TrainingFolder
from testkit.h100.install import IMAGE_VERSION
from testkit.process import leftovers
from testkit.trained import deployment_of, evaluated_prompts, read_record, stock_acceptance
from tests.checkpoints import write_checkpoints
from tests.engine.gateway import FAULTS, PLUGINS, eventually, serving
from tests.engine.releases import on_v2, sources
from tests.support import DRAFTGATE, ENVIRON

ENGINE = {"max_model_len": 128, "kv_cache_memory_bytes": 64 << 20, "gpu_memory_utilization": 0.1}
FLAGS = ["--dtype=float32", *(f"--{name}={value}" for name, value in ENGINE.items())]
_letters = random.Random(0)
PROMPTS = ["".join(_letters.choices("abcdefgh ", k=8)) for _ in range(160)]
ANSWER_TOKENS = 24
# vLLM imports Qwen's image code for any Qwen3.5. It needs torchvision, which we leave out.
WITHOUT_TORCHVISION = """\
import sys, types
for name in ("qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl"):
    sys.modules[f"transformers.models.{name}"] = types.SimpleNamespace(smart_resize=None)
"""
recorded = pytest.mark.xdist_group("engine/test_train/recorded")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = write_checkpoints(tmp_path_factory.mktemp("checkpoints"))
    (root / "prompts.txt").write_text("\n".join(PROMPTS))
    return root


@pytest.fixture(scope="module")
def traffic(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    command = [DRAFTGATE, "serve", tiny / "qwen3", *FLAGS, "--port={port}", "--record=traffic"]
    with serving(command, folder) as gateway, ThreadPoolExecutor(16) as clients:
        list(clients.map(lambda prompt: gateway.tokens(prompt, ANSWER_TOKENS), PROMPTS))
    return folder / "traffic"


def train(target, workload, out, *flags):
    """The limit on epochs ends it, long before the budget does."""
    command = [DRAFTGATE, "train", target, *FLAGS, f"--workload={workload}", f"--out={out}"]
    return [*command, "--budget=10h", *flags]


def finish(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **{"env": ENVIRON} | options)
    assert done.returncode == 0, done.stderr
    return done


def assert_vllm_accepts_what_was_learnt(out, variables, tokens=None):
    progress = read_record(out).progress
    untrained, best = progress.curve[0], progress.best
    assert best.loss < untrained.loss
    deployment = deployment_of(out, tokens or len(best.acceptance), **ENGINE)
    log = out.parent / "vllm.log"
    seen = stock_acceptance(deployment, evaluated_prompts(out), log, ENVIRON | variables)
    assert seen[0] > untrained.acceptance[0] + 0.1
    # The engine also counts a draft that passes the end of an answer, and these are short.
    assert seen[0] == pytest.approx(best.acceptance[0], abs=0.05)
    assert 1 + sum(seen) == pytest.approx(best.acceptance_length, rel=0.15)


@recorded
@pytest.mark.parametrize(
    ("method", "start_from", "flags", "as_in_the_image"),
    [
        pytest.param(None, "eagle3", ["--processes=2"], True, id="published eagle3, torchrun"),
        pytest.param("dflash", None, ["--hidden-state-cache=0"], False, id="new dflash"),
        pytest.param("dspark", None, [], True, id="new dspark"),
        pytest.param("draft-model", "mimo", [], False, id="draft model"),
    ],
)
def test_a_drafter_learns_from_a_recording(
    tiny, traffic, tmp_path, method, start_from, flags, as_in_the_image
):
    out, flags = tmp_path / "out", [*flags, "--no-tune", "--learning-rate=3e-3"]
    if start_from == "mimo":  # Of that, only the Qwen2 model is wanted.
        config = json.loads((tiny / "mimo/config.json").read_text())
        config |= {"architectures": ["Qwen2ForCausalLM"], "num_nextn_predict_layers": 0}
        (tiny / "mimo/config.json").write_text(json.dumps(config))
    flags += [f"--method={method}"] * bool(method) + [f"--from={tiny}/{start_from}"] * bool(
        start_from
    )
    done = finish(train(tiny / "qwen3", traffic, out, *flags))

    record = read_record(out)
    assert (record.recorded, record.generated) == (len(PROMPTS), 0)
    assert record.progress.batches == record.progress.step * (1 + ("--processes=2" in flags))
    assert "Starting the target" not in done.stderr
    assert "little data" in done.stderr
    assert sorted(os.listdir(out)) == ["drafter", "held-out.jsonl", "logs", "training.json"]
    variables = on_v2(sources(IMAGE_VERSION)) if as_in_the_image else {}
    assert_vllm_accepts_what_was_learnt(out, variables)


def test_an_mtp_layer_learns_and_is_served_beside_the_unchanged_target(tiny, tmp_path, write):
    out, target = tmp_path / "out", tiny / "qwen3_5"
    flags = ["--method=mtp", "--no-tune", "--learning-rate=3e-3", f"--max-tokens={ANSWER_TOKENS}"]
    write(WITHOUT_TORCHVISION, "sitecustomize.py")
    variables = {"PYTHONPATH": os.pathsep.join([ENVIRON["PYTHONPATH"], str(tmp_path)])}
    finish(train(target, tiny / "prompts.txt", out, *flags), env=ENVIRON | variables)
    assert_vllm_accepts_what_was_learnt(out, variables)


@pytest.mark.timeout(1800)  # It starts six engines.
def test_a_run_from_prompts_survives_a_kill_and_ends_in_a_verified_deployment(
    tiny, tmp_path, write
):
    write("", "paced")  # Every step takes the same time, so a good drafter is sure to win.
    out = tmp_path / "out"
    command = train(tiny / "qwen3", tiny / "prompts.txt", "out", FAULTS, "--json", "--k=3")
    command += [f"--max-tokens={ANSWER_TOKENS}", "--concurrency=2", "--requests=4", "--repeats=2"]
    command += ["--spec-lookup=off"]
    options = {"cwd": tmp_path, "env": ENVIRON | {"PYTHONPATH": PLUGINS}}

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        assert any("Step" in line and "Step 0" not in line for line in process.stderr)
        trainer = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
    assert trainer
    eventually(lambda: not leftovers(trainer))
    assert not (out / "drafter").exists()
    before = TrainingFolder(out).read_progress().curve

    done = finish(command, **options)
    assert "Starting the target" not in done.stderr
    record, tuning = read_record(out), json.loads(done.stdout)["tuning"]
    assert record.generated == len(PROMPTS)
    assert len(before) >= 2
    assert record.progress.curve[: len(before)] == before
    assert [one["name"] for one in tuning["candidates"]] == ["eagle3 drafter (new)", "ngram"]
    assert tuning["candidates"][0]["status"] == "confirmed", tuning["recommendation"]
    assert tuning["candidates"][0]["verification"]["verdict"] == "passes"
    served = yaml.safe_load((out / "deployment.yaml").read_text())["drafter"]
    assert (served["method"], served["model"]) == ("eagle3", str(out / "drafter"))
    assert 'id="learning"' in (out / "report.html").read_text()
    seen = next(one for one in tuning["points"] if one["tokens"] == 3)["acceptance_by_position"]
    assert seen[0] > before[0].acceptance[0] + 0.1
    assert record.progress.best.loss < before[0].loss

    again = subprocess.run(command, capture_output=True, text=True, **options)
    assert (again.returncode, "holds a finished run" in again.stderr) == (2, True)


def test_the_trainer_keeps_off_the_attention_of_cudnn(tmp_path):
    """On an H100 torch would choose it, and with a mask it can give NaN."""
    script = """if True:
        import pathlib, types, torch
        from draftgate.training.trainer import __main__ as trainer
        say = lambda: print(torch.backends.cuda.cudnn_sdp_enabled(), flush=True)
        trainer.Training = lambda *_: types.SimpleNamespace(run=say)
        say()
        trainer.main("train", types.SimpleNamespace(work=pathlib.Path()))
    """
    options = {"cwd": tmp_path, "env": ENVIRON, "stdin": subprocess.DEVNULL, "text": True}
    said = subprocess.check_output([trainer_python(), "-c", script], **options)
    assert said.split()[:2] == ["True", "False"]


def test_a_new_eagle3_head_copies_the_token_that_it_attends_to(tmp_path):
    """The output head is not the embedding, and the values are half as wide as either."""
    script = """if True:
        import torch
        from transformers import LlamaConfig
        from speculators.models.eagle3.model_definitions import LlamaDecoderEagle3FirstLayer
        from draftgate.training.trainer.methods.copying import start_as_copier
        torch.manual_seed(0)
        config = LlamaConfig(hidden_size=128, num_attention_heads=4, num_key_value_heads=2)
        layer, inputs = LlamaDecoderEagle3FirstLayer(config, 0), torch.randn(200, 128)
        outputs = inputs @ torch.linalg.qr(torch.randn(128, 128)).Q

        def copied():
            values = layer.self_attn.v_proj(torch.cat([inputs, torch.randn(200, 128)], 1))
            heads = values.view(200, 2, 32).repeat_interleave(2, 1).flatten(1)
            tokens = (layer.self_attn.o_proj(heads) @ outputs.T).argmax(1)
            return (tokens == torch.arange(200)).sum().item()

        before = copied()
        start_as_copier(layer, inputs, outputs)
        print(before, copied())
    """
    said = subprocess.check_output([trainer_python(), "-c", script], cwd=tmp_path, env=ENVIRON)
    before, after = map(int, said.split()[-2:])
    assert before < 10 < 190 < after
