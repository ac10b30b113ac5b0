"""Whether a checkpoint can replace another in place. tests/engine swaps on real engines."""

import json

import pytest
import torch
from safetensors.torch import load_file

from app.errors import DraftgateError
from app.swap.checkpoint import fingerprint
from tests.checkpoints import write_checkpoints
from tests.engine.swaps import edited, scrambled


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("checkpoints"))


def read(folder, method="eagle3"):
    return fingerprint("name", folder, method, target_layers=4)


def test_the_hash_follows_the_weights_and_not_the_file_format(tiny, tmp_path):
    original, other = read(tiny / "eagle3"), read(scrambled(tiny / "eagle3", tmp_path / "other"))
    assert other.hash != original.hash
    assert list(other.differences(original)) == []
    (tmp_path / "other/model.safetensors").unlink()
    torch.save(load_file(tiny / "eagle3/model.safetensors"), tmp_path / "other/pytorch_model.bin")
    assert read(tmp_path / "other").hash == original.hash


def test_of_a_whole_model_only_the_mtp_layer_counts(tiny, tmp_path):
    kept = ["mtp", "embed", "lm_head"]
    other = scrambled(tiny / "mimo", tmp_path / "other", kept)
    assert read(other, "mtp").hash == read(tiny / "mimo", "mtp").hash


@pytest.mark.parametrize(
    ("tensors", "config", "difference"),
    [
        ({"fc.weight": torch.ones(2, 2)}, {}, "its tensor fc.weight is [2, 2]"),
        ({"fc.weight": torch.ones(128, 384, dtype=torch.int8)}, {}, "of torch.int8"),
        ({"layers.1.norm.weight": torch.ones(1)}, {}, "has no tensor layers.1.norm.weight"),
        ({}, {"eagle_aux_hidden_state_layer_ids": [3, 2, 1]}, "choice of the target's layers"),
        ({}, {"norm_before_residual": True}, "its norm_before_residual is True"),
    ],
)
def test_a_difference_in_shape_or_settings_is_named(tiny, tmp_path, tensors, config, difference):
    other = edited(tiny / "eagle3", tmp_path / "other", lambda all: all.update(tensors))
    path = other / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    assert difference in next(read(other).differences(read(tiny / "eagle3")))


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_weight_that_is_not_finite_is_refused(tiny, tmp_path, value):
    other = edited(
        tiny / "eagle3", tmp_path / "other", lambda all: all["fc.weight"][5, 5].fill_(value)
    )
    with pytest.raises(DraftgateError, match=r"fc\.weight of name has a NaN or an infinite"):
        read(other)


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -1, None])
def test_a_file_that_is_cut_off_or_missing_is_refused(tiny, tmp_path, kept_bytes):
    path = edited(tiny / "eagle3", tmp_path / "other", lambda all: None) / "model.safetensors"
    path.unlink() if kept_bytes is None else path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(DraftgateError, match=r"again\.$|has no weights"):
        read(path.parent)
