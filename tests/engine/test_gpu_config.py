"""What the image's vLLM makes of each deployment on MI300X. One process resolves them all."""

import csv
import json
import subprocess
import sys

import pytest

from drafters.releases import RELEASES, installed_version
from testkit.h100.install import IMAGE_VERSION
from tests.engine.releases import on_v2, sources
from tests.support import ENVIRON, ROOT, shared_data

ALL_REDUCE_TABLE = 65536
QWEN_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "dtype": "bfloat16",
}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
LLAMA_70B = QWEN_8B | LLAMA | {"hidden_size": 8192, "num_hidden_layers": 80}
LLAMA_70B |= {"intermediate_size": 28672, "num_attention_heads": 64, "vocab_size": 128256}
EAGLE3 = LLAMA | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
EAGLE3 |= {"draft_vocab_size": 32000}
DSPARK = {"architectures": ["Qwen3DSparkModel"], "num_hidden_layers": 5, "block_size": 7}
DSPARK |= {"mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33], "markov_rank": 256}
SHAPES = {
    "8b": QWEN_8B,
    "8b-dspark": QWEN_8B | DSPARK,
    "8b-eagle3": QWEN_8B | EAGLE3,
    "8b-draft": QWEN_8B | {"hidden_size": 1024, "num_hidden_layers": 28},
    "70b": LLAMA_70B,
    "70b-eagle3": LLAMA_70B | EAGLE3,
    "70b-draft": LLAMA_70B | {"hidden_size": 2048, "num_hidden_layers": 16},
}
PAIRS = {
    "dspark": "{root}/8b --spec-model={root}/8b-dspark",
    "eagle3": "{root}/8b --spec-model={root}/8b-eagle3",
    "70b": "{root}/70b --spec-model={root}/70b-eagle3 -tp 8",
    "draft-model": "{root}/8b --spec-model={root}/8b-draft",
    "ngram": "{root}/8b --spec-method=ngram",
    "suffix": "{root}/8b --spec-method=suffix",
}
# A fixed K is each drafter's own: DSpark's block, and else 3.
FIXED = {"dspark": 7}
SETTINGS = {
    "fixed": "--spec-tokens={k}",
    "auto": "",
    "admin": "--spec-tokens={k}",
    "fixed with the lookup": "--spec-tokens={k} --spec-lookup=request",
    "tp": "-tp 2",
    "dp": "-dp 2",
    "8 seqs": "--max-num-seqs=8",
    "8 seqs, admin": "--max-num-seqs=8 --spec-tokens={k}",
    "1 seq": "--max-num-seqs=1",
}
OTHERS = {
    "70b: lora": "--enable-lora",
    "70b: draft model": "--spec-model={root}/70b-draft",
    "70b: own sizes": f"-cc.decode_cudagraph_capture_request_sizes={list(range(1, 129))}",
    "dspark: own backend": "--attention-backend=ROCM_AITER_FA",
    "dspark: small budget": "--max-num-batched-tokens=8192",
    "dspark: own limit": "--max-cudagraph-capture-size=128",
    "dspark: decode only": "-cc.cudagraph_mode=FULL_DECODE_ONLY",
    "dspark: eager": "--enforce-eager",
    "dspark: adaptive": "-sc.enable_adaptive_verification=true",
    "eagle3: adaptive": "-sc.enable_adaptive_verification=true",
}
CASES = [f"{pair}: {setting}" for pair in PAIRS for setting in SETTINGS]
CASES = [case for case in CASES if case not in ("70b: tp", "70b: dp")]


def resolve(folder, commands, version=IMAGE_VERSION):
    """Each command is its flags, and whether there is an admin key."""
    cases = {
        name: ([*flags.split(), "--skip-tokenizer-init"], "admin" in name)
        for name, flags in commands.items()
    }
    (folder / "cases.json").write_text(json.dumps(cases))
    files = folder / "cases.json", folder / "results.json"
    paths = [] if installed_version().startswith(version) else [sources(version)]
    environ = ENVIRON | on_v2(*paths)
    command = [sys.executable, "-m", "tests.engine.mi300x", *files]
    subprocess.run(command, env=environ, cwd=ROOT, check=True)
    return json.loads(files[1].read_text())


def published():
    """The real configs of each method, where they are at hand."""
    root = ROOT.parent / "shared/data/checkpoints"
    if not root.exists():
        return {}
    with (root / "pairs.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    return {
        f"{row['method']} for {row['target']}": f"{root / row['target']} --language-model-only "
        + (f"--spec-model={root / row['drafter']}" if row["drafter"] else "--spec-method=mtp")
        for row in rows
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("configs")
    for name, shape in SHAPES.items():
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(shape))
    return root


def command(root, case):
    pair, setting = case.split(": ")
    flags = OTHERS[case].replace(" ", "") if case in OTHERS else SETTINGS[setting]
    return f"{PAIRS[pair]} {flags}".format(root=root, k=FIXED.get(pair, 3))


@pytest.fixture(scope="module")
def results(root):
    commands = {case: command(root, case) for case in [*CASES, *OTHERS]}
    for name, pair in published().items():
        for setting, flags in SETTINGS.items():
            commands[f"{name}: {setting}"] = f"{pair} {flags.format(k=3)}"
    return resolve(root, commands)


def resolved(results, case):
    assert "error" not in results[case], results[case]["error"]
    return results[case]


def assert_it_would_start(one, fixed, version=IMAGE_VERSION):
    assert one["vllm"].startswith(version)
    assert one["v2"]
    assert one["same_sizes"]
    assert one["counted"] == len(one["decode"]) + len(one["piecewise"])
    assert one["all_reduce"] < ALL_REDUCE_TABLE
    assert len(one["decode"]) <= 5 * max(48, len(fixed["decode"]))
    for width in one["widths"]:
        requests = {count for count, tokens, _ in one["decode"] if tokens == 1 + width}
        assert max(requests) >= min(one["max_num_seqs"], 500 // (1 + width)), width


@pytest.mark.parametrize("case", CASES)
def test_it_resolves_twice_with_graphs_for_every_width(results, case):
    one, (pair, setting) = resolved(results, case), case.split(": ")
    assert_it_would_start(one, resolved(results, f"{pair}: fixed"))
    assert one["asynchronous"]
    assert one["scheduler"] == (
        "ReportingScheduler" if setting == "fixed" else "SteeredAsyncScheduler"
    )
    assert not [warning for warning in one["warnings"] if "all-reduce" in warning]


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("pair", published() or [None])
def test_so_does_each_published_pair(results, pair, setting):
    shared_data("checkpoints")
    assert_it_would_start(resolved(results, f"{pair}: {setting}"), results[f"{pair}: fixed"])


@pytest.mark.parametrize("version", [f"{RELEASES[0]}.0", f"{RELEASES[-1]}.0"])
def test_so_do_the_oldest_and_the_newest_release(root, tmp_path, version):
    cases = [case for case in CASES if case.startswith(("dspark", "70b"))]
    results = resolve(tmp_path, {case: command(root, case) for case in cases}, version)
    for case in cases:
        fixed = resolved(results, f"{case.partition(':')[0]}: fixed")
        assert_it_would_start(resolved(results, case), fixed, version)


@pytest.mark.parametrize("pair", ["dspark", "eagle3", "70b"])
def test_auto_with_the_lookup_has_at_most_five_times_the_graphs_of_a_fixed_k(results, pair):
    auto, fixed = resolved(results, f"{pair}: auto"), resolved(results, f"{pair}: fixed")
    assert auto["widths"][-1] > auto["max_k"]
    assert len(auto["decode"]) <= 5 * len(fixed["decode"])
    assert fixed["total"] < auto["total"] <= 5 * fixed["total"]
    assert f"up to {auto['total']} ({len(auto['decode'])} for the target's" in auto["banner"]


@pytest.mark.parametrize("case", ["70b: auto", "70b: lora", "70b: draft model"])
def test_the_all_reduces_of_a_70b_model_fit_the_table(results, case):
    one = resolved(results, case)
    tokens = [*one["piecewise"], *(tokens for *_, tokens in one["decode"])]
    targets = (2 * 80 + 1) * sum(count * 8192 * 2 < 8 << 20 for count in tokens)
    assert 0 < targets < one["all_reduce"] < ALL_REDUCE_TABLE


@pytest.mark.parametrize("setting", ["auto", "8 seqs", "1 seq"])
def test_the_drafter_has_graphs_for_every_k(results, setting):
    one = resolved(results, f"eagle3: {setting}")
    assert {k for k in one["widths"] if 1 < k <= one["max_k"]} <= set(one["drafter_k_values"])


def test_the_lookup_takes_no_concurrency_away(results):
    """8,192 tokens hold DSpark's block for 1,024 requests, but the lookup's width for only 546."""
    one = resolved(results, "dspark: small budget")
    assert (one["max_k"], one["widths"][-1], one["max_num_seqs"]) == (7, 15, 1024)
    assert one["max_active_seqs"] is None


def test_attention_is_on_triton_unless_the_user_names_a_backend(results):
    for case in ("dspark: auto", "eagle3: fixed", "ngram: auto"):
        assert resolved(results, case)["backends"] == ["TRITON_ATTN"] * 2
    assert resolved(results, "dspark: own backend")["backends"] == ["ROCM_AITER_FA", None]


def test_the_users_own_sizes_are_kept_with_a_warning(results):
    one = resolved(results, "70b: own sizes")
    assert {count for count, tokens, _ in one["decode"] if tokens == 1} == set(range(1, 129))
    assert any("--disable-custom-all-reduce" in warning for warning in one["warnings"])


def test_the_users_limit_and_mode_are_kept(results):
    limited = resolved(results, "dspark: own limit")
    assert max(tokens for *_, tokens in limited["decode"]) == max(limited["piecewise"]) == 128
    assert not resolved(results, "dspark: decode only")["piecewise"]
    assert resolved(results, "dspark: eager")["banner"] == "none"


@pytest.mark.parametrize("pair", ["dspark", "eagle3"])
def test_adaptive_verification_runs_on_the_scheduler_of_vllm(results, pair):
    one = resolved(results, f"{pair}: adaptive")
    assert one["scheduler"] == "ReportingScheduler"
    assert one["counted"] == len(one["decode"]) + len(one["piecewise"])
    assert {width for _, width, _ in one["decode"]} == {None}
    assert any("trims drafts on the GPU" in warning for warning in one["warnings"])
