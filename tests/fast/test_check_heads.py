"""`check` on the newer kinds of head: what vLLM can load, and for which K."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from app.measure.gpu_test.offline.tiny_models import QWEN3
from tests.fast.test_check_rules import assert_only


@pytest.fixture(autouse=True)
def _beside_the_checkpoints(checkpoints, monkeypatch):
    monkeypatch.chdir(checkpoints)


@pytest.fixture
def p_eagle(edited):
    def p_eagle(**layer):
        verifier = {"name_or_path": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
        proposals = [{"speculative_tokens": 4}]
        return edited(
            "eagle3",
            architectures=["PEagleDraftModel"],
            speculators_model_type="peagle",
            speculators_config={"verifier": verifier, "proposal_methods": proposals},
            transformer_layer_config=QWEN3 | {"model_type": "llama"} | layer,
            **layer,
        )

    return p_eagle


def test_dflash2_is_a_method_of_its_own(check):
    checked = check("qwen3", "--spec-model=dflash2")
    assert (checked.report["method"], checked.report["verdict"]) == ("dflash2", "fits")
    assert "for all of its modules" in checked.said("ok")
    # vLLM's name for it is dflash, which deployments may state.
    explicit = check("qwen3", "--spec-model=dflash2", "--spec-method=dflash")
    assert (explicit.code, explicit.report["method"]) == (0, "dflash2")


def test_tensors_that_vllm_has_no_module_for_are_an_error(check, edited):
    drafter = edited("dflash")
    file = drafter / "model.safetensors"
    save_file(load_file(file) | {"prefix_gru.weight": np.zeros(4, np.float32)}, file)
    assert_only(check("qwen3", "--spec-model", drafter), "error", "lacks: prefix_gru")


def test_a_domino_head_is_known_by_its_config_alone(check, edited):
    config = {"mask_token_id": 127, "target_layer_ids": [0, 2], "projector_type": "domino"}
    drafter = edited("dflash", dflash_config=config)
    (drafter / "model.safetensors").unlink()
    assert "Domino head" in check("qwen3", "--spec-model", drafter).said("error")


def test_an_unknown_architecture_never_fits_and_gets_no_wide_lookup(check, edited, draftgate):
    line = ["qwen3", "--spec-model", edited("dflash", architectures=["DFlash9DraftModel"])]
    checked = check(*line)
    assert (checked.code, checked.report["verdict"]) == (0, "not checked")
    assert "at most 3 tokens" in checked.said("ok")
    assert "no rules for this kind of drafter" in draftgate("check", *line, "--platform=cuda").out


def test_an_architecture_is_refused_before_the_release_that_has_it(check, edited):
    line = ["qwen3", "--spec-model", edited("dflash", architectures=["DSpineDraftModel"])]
    assert_only(check(*line, "--vllm-version=0.34"), "error", r"Use vLLM 0\.3[56] or later")
    assert_only(check(*line), None, "")


def test_p_eagle_is_served_only_by_the_older_releases(check, p_eagle):
    line = ["qwen3", "--spec-model", p_eagle()]
    assert_only(check(*line, "--vllm-version=0.34"), "error", "was the last to serve it")
    line.append("--vllm-version=0.32")
    assert_only(check(*line), "error", "Set `parallel_drafting: true`")
    checked = check(*line, "-sc.parallel_drafting=true")
    assert (checked.code, checked.report["speculative_tokens"]["start"]) == (0, 4)
    assert "K will be fixed" in checked.said("ok")


def test_p_eagle_is_compared_with_its_target(check, p_eagle):
    line = ["qwen3", "--spec-model", p_eagle(hidden_size=256), "-sc.parallel_drafting=true"]
    assert_only(check(*line, "--vllm-version=0.32"), "error", "expects hidden size 256")


@pytest.mark.parametrize(
    ("drafter", "changes", "right", "wrong"),
    [
        ("dflash", {"architectures": ["Qwen3XPressModel"], "xpress_block_size": 6}, 5, 3),
        ("dflash", {"architectures": ["DSpineDraftModel"]}, 3, 2),
        ("dflash", {"architectures": ["LiLiCorrDraftModel"]}, 3, 4),
        ("dspark", {"architectures": ["CohereDSparkModel"], "model_type": "cohere_dspark"}, 3, 4),
    ],
)
def test_a_drafter_that_is_bound_to_its_k(check, edited, drafter, changes, right, wrong):
    line = ["qwen3", "--spec-model", edited(drafter, **changes)]
    assert_only(check(*line, "--spec-tokens", wrong), "error", f"only for .*{right}")
    assert check(*line, "--spec-tokens", right).code == 0
    by_default = check(*line)
    assert (by_default.code, by_default.report["speculative_tokens"]["start"]) == (0, right)
    assert f"The lookup will draft at most {right} tokens" in by_default.said("ok")


def test_a_drafter_may_be_a_subfolder_of_its_target(check, edited):
    target = edited("qwen3")
    edited("eagle3", hidden_size=96).rename(target / "head")
    checked = check(target, "--spec-method=eagle3", "-sc.subfolder=head")
    assert checked.report["drafter"] == f"{target}/head"
    assert_only(checked, "error", "expects hidden size 96")
