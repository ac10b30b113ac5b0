"""Refusing a good pair is the worst outcome."""

import csv
import json
from itertools import product
from pathlib import Path

import pytest
import yaml

from drafters.presets import presets
from tests.support import shared_data

QWEN = "Qwen--Qwen3-8B"
SHAPES = yaml.safe_load(Path(__file__).with_name("preset_shapes.yaml").read_text())


@pytest.fixture
def configs(monkeypatch):
    monkeypatch.chdir(shared_data("checkpoints"))


@pytest.fixture
def pairs(configs):
    with open("pairs.csv", newline="") as file:
        rows = [(row["method"], row["target"], row["drafter"]) for row in csv.DictReader(file)]
    inferred = ("Qwen--Qwen3-235B-A22B-Instruct-2507", "speculators-issue-1065--Qwen3-235B-eagle3")
    return [*rows, ("eagle3", *inferred)]


@pytest.mark.parametrize("platform", ["rocm", "cuda", "cpu"])
@pytest.mark.parametrize("version", ["0.32", "0.36"])
def test_every_published_pair_fits_and_shows_its_method(check, pairs, platform, version):
    for method, target, drafter in pairs:
        flag = f"--spec-model={drafter}" if drafter else f"--spec-method={method}"
        checked = check(target, flag, "--platform", platform, "--vllm-version", version)
        assert (checked.report["verdict"], checked.report["method"]) == ("fits", method), checked
        assert checked.report["memory"]["weights_bytes"] > 10**8


def test_each_drafter_fails_against_every_target_of_another_width(check, pairs):
    widths = {QWEN: 4096, "Qwen--Qwen3.5-27B": 5120, "google--gemma-4-E2B-it": 1536}
    tried = set()
    for _, target, drafter in pairs:
        for other, width in widths.items():
            if drafter and f"size, {width}" not in check(target, "--spec-model", drafter).said(
                "ok"
            ):
                checked = check(other, "--spec-model", drafter)
                assert checked.code == 1
                assert f"but {other} has {width}" in checked.said("error")
                tried.add(drafter)
    assert len(tried) == 8


def test_the_same_width_is_not_enough(check, configs):
    checked = check(QWEN, "--spec-model=yuhuili--EAGLE3-LLaMA3.1-Instruct-8B")
    assert "vocabulary has 128256 tokens" in checked.said("error")
    checked = check(QWEN, "--spec-model=speculators-issue-1065--Qwen3-235B-eagle3")
    assert f"reads layer 93, but {QWEN} has 36" in checked.said("error")


@pytest.mark.parametrize("target", [QWEN, "moonshotai--Kimi-K2.5", "google--gemma-4-E2B-it"])
def test_mtp_fails_on_a_target_without_it(check, configs, target):
    assert "has no MTP layers" in check(target, "--spec-method=mtp").said("error")


@pytest.mark.parametrize(
    ("drafter", "start", "trained", "cache"),
    [
        ("deepseek-ai--dspark_qwen3_8b_block7", 7, 7, 5 * 2 * 8 * 128 * 2),
        ("sgl-project--SpecForge-qwen3-8b-dflash", 7, 15, 5 * 2 * 8 * 128 * 2),
    ],
)
def test_k_context_and_memory(check, configs, drafter, start, trained, cache):
    report = check(QWEN, "--spec-model", drafter).report
    assert report["speculative_tokens"] == {"start": start, "trained": trained, "multiple_of": 1}
    assert report["context_length"] == 40960
    # Five layers of 192,937,984 values, and a projection of 5 x 4096 x 4096, in 16 bits.
    memory = {"weights_bytes": 2_097_152_000, "weights_from": "config"}
    assert report["memory"] == memory | {
        "cache_bytes_per_token": cache,
        "cache_share": round(5 / 41, 3),
        **dict.fromkeys(("state_bytes_per_token", "state_requests", "state_bytes"), 0),
    }


@pytest.fixture
def folder_of(tmp_path):
    def folder_of(model):
        (tmp_path / model).mkdir(parents=True)
        for name, sizes in SHAPES[model].items():
            (tmp_path / model / name).write_text(json.dumps(sizes))
        return tmp_path / model

    return folder_of


@pytest.mark.parametrize("name", [name for name, preset in presets().items() if not preset.speedup])
def test_a_preset_fits_on_both_kinds_of_gpu(check, folder_of, name):
    preset = presets()[name]
    argv = [folder_of(preset.model), f"--preset={name}"]
    if drafter := preset.drafter.get("model"):
        argv.append(f"--spec-model={folder_of(drafter)}")
    for platform, version in product(["rocm", "cuda"], ["0.32", "0.36"]):
        checked = check(*argv, "--platform", platform, "--vllm-version", version)
        assert checked.report["verdict"] == "fits", checked
        steered = check(*argv, "--platform", platform, "--spec-tokens=auto")
        assert steered.report["speculative_tokens"]["start"], steered
        assert "K will follow the load" in steered.said("ok")
        assert checked.report["method"] == preset.drafter["method"]
        assert ("target's hidden size" if drafter else "1 MTP layer") in checked.said("ok")


def test_an_eagle_head_in_mistrals_format_is_checked(check, checkpoints, tmp_path):
    target = checkpoints / "qwen3"
    config = json.loads((target / "config.json").read_text())
    width, tokens = config["hidden_size"], config["vocab_size"]

    def checked(**changes):
        params = {"dim": width, "n_layers": 2, "vocab_size": tokens} | changes
        (tmp_path / "params.json").write_text(json.dumps(params))
        return check(target, "--spec-method=eagle", "--spec-model", tmp_path)

    assert checked().report["verdict"] == "fits"
    assert f"expects hidden size {2 * width}" in checked(dim=2 * width).said("error")
    assert f"has {2 * tokens} tokens" in checked(vocab_size=2 * tokens).said("error")
    short = checked(max_position_embeddings=8, yarn={"factor": 2})
    assert "refuse every request over 8." in short.said("warning")
    assert check(tmp_path, "--spec-method=dspark").report["verdict"] == "not checked"


def test_the_backend_of_mistrals_recipe_is_refused_on_rocm(check, checkpoints):
    argv = (checkpoints / "qwen3", "--attention-backend=FLASH_ATTN_MLA", "--platform")
    assert "NVIDIA only. Remove it, or use TRITON_MLA" in check(*argv, "rocm").said("error")
    assert check(*argv, "cuda").code == 0
