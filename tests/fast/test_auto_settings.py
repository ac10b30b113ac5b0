"""How `auto` and max K are written, and what `check` says of them."""

import pytest

import drafters
from app.config import load_deployment
from app.errors import UsageError
from drafters.fit.pair import Lengths

ADAPTIVE = ["-sc.enable_adaptive_verification", "true"]


def test_auto_and_max_k_come_from_a_file_a_variable_or_a_flag(write):
    text = "drafter: {method: ngram, num_speculative_tokens: Auto, max-speculative-tokens: 5}"
    for argv, environ in [
        (["m", "--config", write(text)], {}),
        (["m", "--spec-method=ngram", "--spec-tokens", "AUTO", "--max-spec-tokens", "5"], {}),
        (
            ["m", "--spec-method=ngram"],
            {"DRAFTGATE_SPEC_TOKENS": "auto", "DRAFTGATE_MAX_SPEC_TOKENS": "5"},
        ),
    ]:
        drafter = load_deployment(argv, environ).drafter
        assert (drafter.num_speculative_tokens, drafter.max_speculative_tokens) == ("auto", 5)
        assert drafter.speculative_config() == {"method": "ngram", "num_speculative_tokens": 4}


def test_a_preset_stays_fixed_unless_auto_is_asked_for():
    assert load_deployment(["--preset=qwen3-8b-dspark"], {}).drafter.fixed_tokens == 7
    argv = ["--preset=qwen3-8b-dspark", "--spec-tokens=auto"]
    assert load_deployment(argv, {}).drafter.fixed_tokens is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--spec-tokens=5", "--max-spec-tokens=4"], "max K is 4, but K is fixed at 5"),
        (["--max-spec-tokens=0"], "--max-spec-tokens: .*equal to 1"),
        (["--max-spec-tokens=129"], "--max-spec-tokens: .*128"),
        (["--spec-tokens=-2"], "--spec-tokens: .*auto, or a whole number"),
    ],
)
def test_a_wrong_k_or_max_k_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        load_deployment(["m", "--spec-method=ngram", *flags], {})


@pytest.mark.parametrize(
    ("method", "lengths", "max_k"),
    [
        ("eagle3", None, 6),
        ("dflash", Lengths(7, trained=15), 15),
        ("dflash", None, None),
        ("mtp", Lengths(2, multiple_of=4), 4),
        ("mtp", Lengths(2, multiple_of=8), 8),
    ],
)
def test_the_usual_max_k_is_one_that_the_checkpoint_can_draft(method, lengths, max_k):
    assert drafters.find(method).max_k(lengths) == max_k


@pytest.mark.parametrize(
    ("changes", "flags", "reason"),
    [
        ({"num_experts": 8}, ["-dp", "2"], "deadlock"),
        ({}, ["--pipeline-parallel-size=2"], "pipeline"),
        ({}, [*ADAPTIVE, "--platform=rocm"], "trims drafts on the GPU"),
        ({}, ["-sc.parallel_drafting", "true"], "parallel_drafting"),
        ({"model_type": "qwen3_next"}, ["--platform=cpu", "--vllm-version=0.32"], "corrupts"),
    ],
)
def test_check_refuses_an_unsafe_auto_and_lets_the_default_fall_back(
    check, edited, checkpoints, changes, flags, reason
):
    pair = [edited("qwen3", **changes), "--spec-model", checkpoints / "eagle3", *flags]
    refused, default = check(*pair, "--spec-tokens=auto"), check(*pair)
    assert (refused.code, default.code) == (1, 0)
    assert reason in refused.said("error")
    assert "K will be fixed" in default.said("ok")


@pytest.mark.parametrize(
    ("flags", "level", "words"),
    [
        ([], "ok", "how much of each request's draft"),
        (["--attention-backend=TRITON_ATTN", "--no-enable-lora"], "ok", "how much of each"),
        (["--platform=cpu"], "error", "the platform is a CPU"),
        (["--enforce-eager"], "error", "--enforce-eager turns off"),
        (["-cc.cudagraph_mode=PIECEWISE"], "error", "cudagraph_mode PIECEWISE"),
        (["-O1"], "error", "-O1 turns off"),
        (["--enable-lora"], "error", "LoRA"),
        (["-pp", "2"], "error", "pipeline parallelism"),
        (["--attention-backend=ROCM_AITER_FA"], "error", "ROCM_AITER_FA does not have"),
        (["-sc.use_local_argmax_reduction", "true"], "error", "the drafter's logits"),
        (["--spec-lookup=request"], "error", "The lookup cannot run here"),
    ],
)
def test_check_knows_where_adaptive_verification_runs(check, checkpoints, flags, level, words):
    pair = [checkpoints / "qwen3", "--spec-model", checkpoints / "eagle3", "--spec-tokens=3"]
    checked = check(*pair, "--platform=rocm", *ADAPTIVE, *flags)
    assert words in checked.said(level)
    assert checked.code == (level == "error")


def test_adaptive_verification_does_nothing_for_ngram(check, checkpoints):
    checked = check(checkpoints / "qwen3", "--spec-method=ngram", "--platform=rocm", *ADAPTIVE)
    assert "n-gram has no confidences" in checked.said("warning")


def test_replicas_of_a_dense_model_may_be_auto(check, checkpoints):
    pair = [checkpoints / "qwen3", "--spec-model", checkpoints / "eagle3"]
    assert check(*pair, "-dp", "2", "--spec-tokens=auto").code == 0


def test_check_refuses_auto_for_a_method_that_it_does_not_know(check, checkpoints):
    pair = [checkpoints / "qwen3", "--spec-method=dfly", "--spec-model", checkpoints / "dflash"]
    assert "K cannot be auto here" in check(*pair, "--spec-tokens=auto").said("error")
