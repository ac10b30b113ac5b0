"""How the lookup is written, and what `check` says of it."""

import pytest

from app.config import load_deployment
from app.config.export import as_yaml, document_of
from app.errors import UsageError


def said(checked):
    findings = checked.report["findings"]
    return " ".join(f"{f['level']}: {f['message']}" for f in findings if f["check"] == "lookup")


def test_the_lookup_comes_from_a_file_a_variable_or_a_flag_and_does_not_reach_vllm(write):
    text = "drafter: {method: ngram, lookup: Shared, max-lookup-tokens: 20}"
    for argv, environ in [
        (["--config", write(text)], {}),
        (["--spec-method=ngram", "--spec-lookup", "SHARED", "--max-lookup-tokens", "20"], {}),
        (
            ["--speculative-config", '{"method": "ngram"}'],
            {"DRAFTGATE_SPEC_LOOKUP": "shared", "DRAFTGATE_MAX_LOOKUP_TOKENS": "20"},
        ),
    ]:
        deployment = load_deployment(["m", *argv], environ)
        drafter = deployment.drafter
        assert (drafter.lookup, drafter.max_lookup_tokens) == ("shared", 20)
        assert drafter.speculative_config() == {"method": "ngram", "num_speculative_tokens": 4}
        assert deployment.engine_flags == ()


@pytest.mark.parametrize("spelling", ["off", "Off", "'OFF'"])
def test_off_is_read_from_yaml_and_written_back(write, spelling):
    text = f"model: m\ndrafter:\n  method: ngram\n  lookup: {spelling}\n"
    written = as_yaml(document_of(load_deployment(["--config", write(text)], {})))
    assert "lookup: 'off'" in written
    assert load_deployment(["--config", write(written)], {}).drafter.lookup == "off"


def test_the_lookup_outlasts_another_method_but_not_the_drafter(write):
    config = ["m", "--config", write("drafter: {method: suffix, lookup: shared}")]
    assert load_deployment([*config, "--spec-method=ngram"], {}).drafter.lookup == "shared"
    assert load_deployment([*config, "--spec-method=none"], {}).drafter.lookup is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--spec-lookup=on"], "--spec-lookup: .*request, shared or off"),
        (["--max-lookup-tokens=0"], "--max-lookup-tokens: .*equal to 1"),
        (["--max-lookup-tokens=128"], "--max-lookup-tokens: .*127"),
        (["--spec-method=none", "--spec-lookup=request"], "--spec-lookup: .*--spec-method ngram"),
        (["-sc.lokup", "off"], "Did you mean 'lookup'"),
    ],
)
def test_a_wrong_lookup_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        load_deployment(["m", "--spec-method=ngram", *flags], {})


def test_check_names_ngram_where_there_is_no_drafter(check, checkpoints):
    assert "--spec-method ngram" in said(check(checkpoints / "qwen3", "--spec-lookup=request"))
    assert check(checkpoints / "qwen3", "--spec-lookup=off").code == 0


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["-sc.draft_sample_method", "probabilistic"], "probabilistic"),
        (["--pipeline-parallel-size=2"], "pipeline"),
        (["--watermark-config", '{"key": 1}'], "watermark"),
    ],
)
def test_check_refuses_an_unsafe_lookup_and_turns_the_default_off(
    check, checkpoints, flags, reason
):
    pair = [checkpoints / "qwen3", "--spec-model", checkpoints / "eagle3", *flags]
    refused, default = check(*pair, "--spec-tokens=3", "--spec-lookup=request"), check(*pair)
    assert (refused.code, default.code) == (1, 0)
    assert reason in refused.said("error")
    assert "ok: The lookup will be off" in said(default)
    assert said(check(*pair, "--spec-tokens=3")) == ""


def test_the_v1_runner_needs_synchronous_scheduling(check, checkpoints, monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    pair = [checkpoints / "qwen3", "--spec-model", checkpoints / "eagle3", "--spec-lookup=request"]
    pair += ["--vllm-version=0.32", "--platform=cuda"]
    assert "pass --no-async-scheduling" in said(check(*pair))
    assert said(check(*pair, "--no-async-scheduling")) == ""


def test_mtp_with_several_layers_has_no_lookup(check, edited):
    target = edited("mimo", num_nextn_predict_layers=2)
    assert "several layers" in said(check(target, "--spec-method=mtp"))


@pytest.mark.parametrize(
    "changes", [{"layer_types": ["linear_attention", "full_attention"]}, {"kv_lora_rank": 8}]
)
def test_some_targets_stay_at_max_k_unless_a_width_is_set(check, edited, changes):
    flags = [edited("qwen3", **changes), "--spec-method=ngram"]
    assert "at most 12 tokens" in said(check(*flags))
    assert said(check(*flags, "--max-lookup-tokens=20")) == ""


def test_a_hybrid_family_with_attention_layers_only_is_not_recurrent(check, edited):
    target = edited("qwen3", mamba_d_state=16, layer_types=["attention"] * 4)
    assert said(check(target, "--spec-method=ngram")) == ""


def test_a_recurrent_draft_model_narrows_the_lookup_too(check, checkpoints, edited):
    drafter = edited("qwen3", layer_types=["linear_attention", "full_attention"])
    assert "keeps a state" in said(check(checkpoints / "qwen3", "--spec-model", drafter))


def test_the_models_own_context_limits_the_width(check, edited):
    target = edited("qwen3", max_position_embeddings=56)
    assert "at most 14 tokens" in said(check(target, "--spec-method=ngram"))


def test_deepseeks_own_dspark_drafter_takes_a_width_that_is_set(check, edited):
    target = edited("qwen3", model_type="deepseek_v4", dspark_block_size=3)
    assert said(check(target, "--spec-method=dspark", "--max-lookup-tokens=9")) == ""


def test_a_drafter_built_for_one_k_keeps_it_whatever_is_set(check, checkpoints, edited):
    target = [checkpoints / "qwen3", "--max-lookup-tokens=30", "--spec-model"]
    sized = edited("dflash", architectures=["LiLiCorrDraftModel"])
    assert "model for one K" in said(check(*target, sized))
    for name in ("dflash", "dflash2"):
        assert said(check(*target, checkpoints / name)) == ""
    on_v1 = check(*target, checkpoints / "dflash", "--platform=cpu", "--vllm-version=0.32")
    assert "V1 runner" in said(on_v1)


def test_check_warns_of_what_shared_lets_clients_learn(check, checkpoints):
    checked = check(checkpoints / "qwen3", "--spec-method=ngram", "--spec-lookup=shared")
    assert checked.code == 0
    assert "by timing" in checked.said("warning")
