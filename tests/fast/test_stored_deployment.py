"""A deployment file that an earlier version of Draftgate wrote still opens whole."""

import yaml

from app.config import load_deployment
from app.config.export import as_yaml, document_of
from tests.support import ROOT

PATH = ROOT / "tests/fast/stored/deployment-1.yaml"
STORED = yaml.safe_load(PATH.read_text(encoding="utf-8"))


def load():
    return load_deployment(["--config", str(PATH)], {})


def test_every_setting_keeps_its_value(caplog):
    deployment = load()
    settings = deployment.model_dump(mode="json", exclude_unset=True)
    assert settings | {"version": deployment.version} == STORED
    assert deployment.environment == {"VLLM_USE_V2_MODEL_RUNNER": "1"}
    assert deployment.drafter.speculative_config(start=3) == {
        "method": "dflash",
        "model": "z-lab/Qwen3.6-27B-DFlash",
        "num_speculative_tokens": 3,
        "attention_backend": "TRITON_ATTN",
    }
    assert caplog.text == ""


def test_it_is_exported_again_with_the_same_settings():
    assert yaml.safe_load(as_yaml(document_of(load()))) == STORED
