"""`draftgate check` and `presets` for someone who comes from `vllm serve`."""

import json

import pytest

from drafters.checkpoint.checkpoint import HfConfig
from drafters.fit.hybrid import attention_layers, draft_states
from tests.support import shared_data

MIGRATED = ["--speculative-config", '{"model": "eagle3", "num_speculative_tokens": 3}']
FEATURES = ("auto", "lookup", "prediction", "estimate")


@pytest.fixture(autouse=True)
def _beside_the_checkpoints(checkpoints, monkeypatch):
    monkeypatch.chdir(checkpoints)


def on(checked):
    return [name for name in FEATURES if checked.report["features"][name]["on"]]


def test_a_migrated_config_is_told_what_it_lacks_and_each_flag_that_is_named_works(
    check, draftgate
):
    checked = check("qwen3", *MIGRATED)
    assert (on(checked), checked.report["num_speculative_tokens"]) == ([], 3)
    for name, feature in checked.report["features"].items():
        flag = feature["why"].partition("--")[2].split()[:2]
        assert name in on(check("qwen3", *MIGRATED, f"--{flag[0]}", flag[1]))
    text = draftgate("check", "qwen3", *MIGRATED, "--vllm-version=0.36").out
    assert "K:            3, fixed." in text
    assert "auto:         off  K is set to 3. --spec-tokens auto turns it on." in text


def test_what_is_on_by_default_and_what_no_flag_can_turn_on(check):
    checked = check("qwen3", "--spec-model=eagle3")
    assert (on(checked), checked.report["num_speculative_tokens"]) == ([*FEATURES], "auto")
    assert checked.report["max_speculative_tokens"] == 6
    why = check("qwen3", *MIGRATED, "-pp=2").report["features"]["auto"]["why"]
    assert "--spec-tokens auto would be refused, because steps overlap" in why
    assert "There is no drafter" in check("qwen3").report["features"]["lookup"]["why"]


def test_a_head_that_learn_will_make_counts_as_the_drafter(check, tmp_path):
    checked = check("qwen3", f"--learn={tmp_path}")
    assert (checked.report["method"], on(checked)) == ("eagle3", [*FEATURES])


@pytest.mark.parametrize(
    ("flags", "max_k", "gib"),
    [
        (["--max-num-seqs=64", "--max-spec-tokens=6"], 6, 54),
        (["--max-num-seqs=64"], 3, 27),
        ([], 3, 27),
        (["--max-num-seqs=32"], 5, 22.5),
        (["--max-num-seqs=64", "-tp=4"], 6, 54),
        (["--max-num-seqs=64", "--mamba-ssm-cache-dtype=float16"], 5, 22.5),
        (["--max-num-seqs=64", "--spec-tokens=2"], 2, 18),
    ],
)
def test_a_hybrids_states_are_counted_and_limit_max_k(check, edited, flags, max_k, gib):
    """The sizes are those of Qwen3.5-27B."""
    sizes = {"linear_num_value_heads": 48, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    sizes |= {"layer_types": [*["linear_attention"] * 3, "full_attention"] * 16}
    target = edited("qwen3_5", **sizes, mamba_ssm_dtype="float32", num_attention_heads=4)
    report = check(target, "--spec-method=mtp", *flags).report
    assert (report["max_speculative_tokens"], report["memory"]["state_bytes"]) == (
        max_k,
        gib * 2**30,
    )


@pytest.mark.parametrize(
    ("config", "cached", "values"),
    [
        (
            {
                "hybrid_override_pattern": "M-M*-M",
                "mamba_num_heads": 4,
                "mamba_head_dim": 8,
                "ssm_state_size": 16,
            },
            1,
            3 * 512,
        ),
        ({"attn_layer_period": 8, "mamba_expand": 2, "mamba_d_state": 16}, 2, 14 * 20 * 16),
        (
            {"linear_attn_config": {"kda_layers": [1, 2, 3], "num_heads": 2, "head_dim": 4}},
            13,
            2 * 3 * 32,
        ),
        ({"layer_types": ["sliding_attention", "full_attention", "conv"]}, 2, 0),
        ({}, 16, 0),
    ],
)
def test_each_family_has_its_layers_and_its_state(config, cached, values):
    model = HfConfig({"num_hidden_layers": 16, "hidden_size": 10} | config)
    assert (attention_layers(model), draft_states(model, {}).bytes_per_token) == (
        cached,
        2 * values,
    )


def test_published_configs_have_the_states_and_the_context_that_they_state(check):
    folder = shared_data("checkpoints")
    line = [folder / "Qwen--Qwen3.5-27B", "--spec-method=mtp", "--max-spec-tokens=6"]
    assert check(*line).report["memory"]["state_bytes"] == 54 * 2**30
    line = [folder / "deepseek-ai--DeepSeek-V3", "--spec-method=mtp"]
    assert "only 163,840 positions" in check(*line, "--max-model-len=400000").said("error")
    assert check(*line, "--max-model-len=163840").code == 0


def test_a_context_that_the_model_lacks_is_an_error_unless_vllm_would_take_it(check, monkeypatch):
    assert "has only 512 positions" in check("qwen3", "--max-model-len=1k").said("error")
    linear = '--hf-overrides={"rope_parameters": {"rope_type": "linear", "factor": 2}}'
    assert check("qwen3", "--max-model-len=1K", linear).code == 0
    assert check("qwen3", "--max-model-len=-1").code == 0
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert check("qwen3", "--max-model-len=1k").code == 0


def test_a_drafter_that_cuts_a_context_that_was_asked_for_is_an_error(check, edited):
    line = ["qwen3", "--spec-model", edited("qwen3", max_position_embeddings=64)]
    checked = check(*line, "--vllm-version=0.33", "--max-model-len=256")
    assert (checked.code, "set --max-model-len 64" in checked.said("error")) == (1, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--tool-call-parser=Hermes"], "no tool_call_parser named 'Hermes'. Did you mean hermes"),
        (["--reasoning-parser=zzz"], "It has "),
        (["--tool-call-parser=hermes", "--reasoning-parser=qwen3"], ""),
        (["--tool-call-parser=mine", "--tool-parser-plugin=mine.py"], ""),
    ],
)
def test_a_parser_must_be_one_of_vllms(check, flags, words):
    checked = check("qwen3", *flags)
    assert (checked.code, words in checked.said("error")) == (bool(words), True)


def test_presets_remarks_on_another_model_and_leads_to_a_drafter(draftgate):
    remark = "not for acme/DeepSeek-R1-Qwen3-8B itself, but for Qwen/Qwen3-8B"
    assert remark in draftgate("presets", "acme/DeepSeek-R1-Qwen3-8B").out
    assert "itself" not in draftgate("presets", "/models/Qwen3-8B/").out
    assert "draftgate serve mimo --spec-method mtp" in draftgate("presets", "mimo").out
    assert json.loads(draftgate("presets", "mimo", "--json").out)["has_mtp"] is True
    text = draftgate("presets", "./qwen3_5/../gemma4").out
    assert all(words in text for words in ("--learn learnt", "draftgate train ./qwen3_5/../gemma4"))
