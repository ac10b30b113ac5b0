import pytest

import drafters
from drafters.checkpoint.checkpoint import HfConfig

# Our name, vLLM's, and the checkpoint that it is given.
METHODS = [
    ("mtp", "mtp", None),
    ("gemma4-mtp", "mtp", "assistant"),
    ("eagle3", "eagle3", "head"),
    ("dflash", "dflash", "head"),
    ("dflash2", "dflash", "head"),
    ("eagle", "eagle", "head"),
    ("dspark", "dspark", "head"),
    ("draft-model", "draft_model", "small"),
    ("ngram", "ngram", None),
    ("suffix", "suffix", None),
]


def test_each_module_is_one_method():
    names = sorted(method.name for method in drafters.methods())
    assert names == sorted(["none", *(name for name, _, _ in METHODS)])


@pytest.mark.parametrize(("name", "vllm_name", "model"), METHODS)
def test_vllm_is_always_given_the_method_and_k(name, vllm_name, model):
    expected = {"method": vllm_name, "num_speculative_tokens": 6, "own_key": 1}
    expected |= {"model": model} if model else {}
    assert drafters.find(name).speculative_config(model, 6, {"own_key": 1}) == expected


@pytest.mark.parametrize("name", ["gemma4-mtp", "eagle3", "dflash", "draft-model"])
def test_a_missing_checkpoint_is_refused(name):
    with pytest.raises(drafters.DrafterError, match="--spec-model"):
        drafters.find(name).speculative_config(None, 3, {})


def test_none_turns_speculation_off_whatever_else_is_set():
    assert drafters.find("None").speculative_config("head", 3, {"own_key": 1}) is None


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        (" Draft_Model ", "draft-model"),
        ("deepseek_mtp", "mtp"),
        ("gemma4_mtp", "gemma4-mtp"),
        ("[ngram]", "ngram"),
    ],
)
def test_the_spellings_of_vllm_work_too(spelling, name):
    assert drafters.find(spelling).name == name


def test_a_method_from_a_newer_vllm_passes_through():
    method = drafters.find("next_thing")
    assert not drafters.is_known(method)
    assert method.speculative_config("head", None, {}) == {"method": "next_thing", "model": "head"}


@pytest.mark.parametrize(
    ("vllm_name", "config", "name"),
    [
        ("mtp", {"model_type": "gemma4_mtp", "architectures": ["Gemma4MTPModel"]}, "gemma4-mtp"),
        ("mtp", {"model_type": "mimo_mtp"}, "mtp"),
        ("dflash", {"model_type": "eagle", "architectures": ["DFlash2DraftModel"]}, "dflash2"),
        ("dflash", {"model_type": "eagle", "architectures": ["DFlashDraftModel"]}, "dflash"),
        ("ngram", {"model_type": "qwen3", "num_hidden_layers": 36}, "ngram"),
    ],
)
def test_the_loaded_config_tells_apart_the_methods_that_vllm_has_one_name_for(
    vllm_name, config, name
):
    assert drafters.identify(vllm_name, HfConfig(config)).name == name
