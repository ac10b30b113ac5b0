"""Starts on the mock H100: vLLM's CUDA build compiles, captures its graphs, warms up and serves.

No kernel runs, so the tokens mean nothing. Each start takes minutes, and none may fall back.
"""

import contextlib
import json
import re
import shutil

import pytest

from app.measure.gpu_test.offline import eight_b
from testkit.h100.install import install
from tests.checkpoints import write_checkpoints
from tests.engine import swaps
from tests.engine.gateway import ADMIN_KEY, eventually, serving
from tests.support import ROOT

pytestmark = pytest.mark.timeout(1800)

HYBRID = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 128}
HYBRID |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
HYBRIDS = {
    "short-conv": {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"],
        "conv_dim": 256,
        "block_dim": 256,
    },
    "mamba": {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M*",
        "mamba_num_heads": 8,
        "mamba_head_dim": 64,
        "n_groups": 1,
    },
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = write_checkpoints(tmp_path_factory.mktemp("models"))
    eight_b.write_pair(root)
    for name, own in HYBRIDS.items():
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(HYBRID | own))
    return root


@pytest.fixture
def started(models):
    @contextlib.contextmanager
    def started(*flags, weights="dummy"):
        mock = install()
        command = [mock.python, "-P", "-m", "draftgate", "serve", *flags, "--port={port}"]
        command += [f"--load-format={weights}", "--dtype=bfloat16"]
        variables = mock.environ | {"H100_ACCEPTS": "1", "DRAFTGATE_ADMIN_KEY": ADMIN_KEY}
        variables["TORCHDYNAMO_DISABLE"] = None  # The other tests compile nothing.
        with serving(command, models, **variables) as gateway:
            assert gateway.total("draftgate_start_fallback") == 0, gateway.log[-4000:]
            assert re.search("Graphs: +up to", gateway.log)
            assert "SteeredAsyncScheduler" in gateway.log
            yield gateway
            assert "Traceback" not in gateway.log

    return started


def assert_it_serves_at_every_k(gateway):
    for k in ("auto", *range(gateway.speculation()["max_speculative_tokens"] + 1)):
        gateway.pin(k)
        assert [len(answer) for answer in gateway.tokens([[5] * 8] * 3, 24)] == [24] * 3
    assert gateway.total("draftgate_policy_errors_total") == 0
    assert gateway.total("draftgate_lookup_errors_total") == 0
    assert gateway.total("draftgate_statistics_errors_total") == 0


def test_the_shipped_deployment_has_everything_on(started, models):
    tokenizer = json.loads((models / "8b/tokenizer.json").read_text())
    words, markers = tokenizer["model"]["vocab"], ("think", "/think", "tool_call", "/tool_call")
    for token, marker in enumerate(markers, 1000):  # The parsers look for these.
        words[f"<{marker}>"] = words.pop(eight_b.word(token))
    (models / "8b/tokenizer.json").write_text(json.dumps(tokenizer))

    with started("8b", "--spec-model=8b-dspark", f"--config={ROOT}/deploy/rocm.yaml") as gateway:
        assert "K=auto (0 to 7), lookup=request (up to 15)" in gateway.log
        assert "tokens from device memory" in gateway.log
        assert "sampled_drafts, swap, drafter_time" in gateway.log
        assert gateway.openai.models.list().data[0].max_model_len == 40960
        assert_it_serves_at_every_k(gateway)
        gateway.pin("auto")
        answer = gateway.openai.chat.completions.create(
            model="8b",
            messages=[{"role": "user", "content": "w5 w6"}],
            prediction={"type": "content", "content": "w12 " * 64},
            max_tokens=64,
            temperature=0,
        )
        assert answer.usage.completion_tokens_details.accepted_prediction_tokens > 0


@pytest.mark.parametrize(
    ("target", "flags"), [("short-conv", []), ("mamba", []), ("mamba", ["--spec-tokens=3"])]
)
def test_a_hybrid_starts_with_auto_and_with_an_admin_key(started, target, flags):
    line = [target, "--tokenizer=qwen3", "--spec-method=ngram", "--max-num-seqs=8", *flags]
    with started(*line, "--max-spec-tokens=3") as gateway:
        assert_it_serves_at_every_k(gateway)


def test_lora_starts_on_the_default_budget_with_a_narrower_lookup(started):
    with started("qwen3", "--spec-model=eagle3", "--enable-lora") as gateway:
        assert gateway.speculation()["lookup"]["widths"][-1] == 7
        assert_it_serves_at_every_k(gateway)


def test_a_draft_vocabulary_is_on_by_default_for_a_large_head(started, models):
    target = shutil.copytree(models / "mimo", models / "large-head")
    config = json.loads((target / "config.json").read_text()) | {"vocab_size": 65536}
    (target / "config.json").write_text(json.dumps(config))
    with started("large-head", "--spec-method=mtp", "--max-num-seqs=8") as gateway:
        assert "drafts from 32768 of its head's 65536 rows" in gateway.log
        assert_it_serves_at_every_k(gateway)


def test_dflash2_has_a_wide_lookup(started):
    with started("qwen3", "--spec-model=dflash2", "--max-num-seqs=8") as gateway:
        assert gateway.speculation()["lookup"]["widths"][-1] == 15
        assert_it_serves_at_every_k(gateway)


def test_a_wide_lookup_beside_a_block_drafter_takes_no_concurrency_away(started):
    """vLLM would make room for 15 drafted tokens of each request, and so run only 546 of 1,024."""
    with started("qwen3", "--spec-model=dspark") as gateway:
        assert gateway.speculation()["lookup"]["widths"][-1] == 15
        assert "Overriding max_num_active_seqs" not in gateway.log
        assert_it_serves_at_every_k(gateway)


def test_a_learning_gateway_sets_memory_aside_captures_and_swaps_under_graphs(started, models):
    def cache_gib(gateway):
        return float(re.search(r"Available KV cache memory: ([\d.]+) GiB", gateway.log)[1])

    line = ["qwen3", "--spec-model=dspark", "--max-num-seqs=8"]
    with started(*line, weights="auto") as gateway:
        without = cache_gib(gateway)
    with started(*line, "--learn=learnt", "--learn-buffer-bytes=64MiB", weights="auto") as gateway:
        reserved = float(re.search(r"about ([\d.]+) GiB of one device", gateway.log)[1])
        assert without - cache_gib(gateway) == pytest.approx(reserved, abs=0.1)
        eventually(lambda: gateway.total("draftgate_learning_state", state="waiting"))
        assert_it_serves_at_every_k(gateway)
        other = swaps.scrambled(models / "dspark", models / "other")
        for body in ({"model": str(other)}, {"undo": True}):
            response = swaps.put(gateway, **body)
            assert response.status_code == 200, response.text
            assert_it_serves_at_every_k(gateway)
        assert gateway.total("draftgate_learning_errors_total") == 0
