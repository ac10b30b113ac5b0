import csv
import json
import os
import re
import shlex
from collections import defaultdict
from statistics import geometric_mean

import pytest

from app.cli.preflight import preflight
from app.config import load_deployment
from app.config.layers import option_name
from app.errors import UsageError
from drafters import find
from drafters.presets import presets
from drafters.releases import RELEASES
from tests.support import shared_data

METHODS = {"Native MTP": "mtp", "Gemma 4 MTP": "gemma4-mtp", "EAGLE-3": "eagle3"}


def preset_of(model, title):
    key = (model, find(METHODS.get(title, title)).name)
    (preset,) = (p for p in presets().values() if (p.model, p.drafter["method"]) == key)
    return preset


def test_k_and_the_speed_ups_are_those_of_the_published_sweeps():
    sweeps = defaultdict(lambda: defaultdict(list))
    with shared_data("mi300x_sweeps.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            pair = (row["target_model"], row["method"], row["drafter_checkpoint"])
            sweeps[pair][int(row["num_speculative_tokens"])].append(float(row["speedup"]))
    assert len(sweeps) == sum(bool(preset.speedup) for preset in presets().values()) == 21
    for (model, title, checkpoint), by_k in sweeps.items():
        preset, best = preset_of(model, title), max(by_k, key=lambda k: geometric_mean(by_k[k]))
        every = [value for values in by_k.values() for value in values]
        assert preset.drafter.get("model", "") == checkpoint
        assert preset.drafter["num_speculative_tokens"] == best
        assert preset.speedup == (min(by_k[best]), max(by_k[best]))
        assert preset.speedup_any_k == (min(every), max(every))


def test_the_settings_are_those_of_the_published_recipes():
    compared = 0
    for section in shared_data("mi300x_recipes.md").read_text().split("\n## ")[3:]:
        model, common = section.split("\n")[0], re.search("Common: `(.*)`", section)[1]
        environment = dict(re.findall(r"(VLLM_\w+)=(\w+)", section))
        int4 = environment.pop("VLLM_ROCM_QUICK_REDUCE_QUANTIZATION", None)
        for title, extra, config in re.findall(r"\| (.*?) \|(.*)\| `(\{.*\})`", section):
            preset, flags = preset_of(model, title), f" {common} {extra.strip(' `')}"
            words = (flag.lower().split() for flag in flags.split(" --")[1:])
            engine = {option_name(name): "".join(value) or "true" for name, *value in words}
            opt_in = {
                "remote-code": engine.pop("trust_remote_code", None),
                "gemma-template": engine.pop("chat_template", None),
                "int4-all-reduce": int4,
            }
            assert {key: str(value).lower() for key, value in preset.engine.items()} == engine
            assert preset.environment == environment
            assert set(preset.opt_in) == {name for name, used in opt_in.items() if used}
            assert preset.drafter.keys() == json.loads(config).keys() | {"method"}
            compared += 1
    assert compared == 21


def test_a_preset_is_a_whole_deployment_and_the_weakest_source(write):
    def load(line, **variables):
        return load_deployment(shlex.split(line), variables)

    whole = load("--preset Qwen3-8B_DSpark")
    drafter = {"model": "deepseek-ai/dspark_qwen3_8b_block7", "num_speculative_tokens": 7}
    assert (whole.model, whole.engine["max_model_len"]) == ("Qwen/Qwen3-8B", 4096)
    assert whole.drafter.speculative_config() == drafter | {"method": "dspark"}
    assert load("", DRAFTGATE_PRESET="qwen3-8b-dspark").model_dump() == whole.model_dump()

    path = write("preset: qwen3-8b-dspark\nengine: {max-model-len: 9}")
    changed = load(f"copy --config {path} --spec-tokens 3")
    assert (changed.model, changed.engine["max_model_len"]) == ("copy", 9)
    assert (changed.drafter.model, changed.drafter.num_speculative_tokens) == (drafter["model"], 3)
    assert load(f"--config {path} --spec-method ngram").drafter.model is None
    with pytest.raises(UsageError, match="Did you mean 'qwen3-8b-dspark'"):
        load("--preset qwen3-8b-dsprak")


def test_one_word_steers_a_preset_from_its_own_k():
    steered = load_deployment(["--preset=qwen3-8b-dflash"], {"DRAFTGATE_SPEC_TOKENS": "auto"})
    fixed = load_deployment(["--preset=qwen3-8b-dflash"], {})
    assert (steered.drafter.fixed_tokens, steered.engine) == (None, fixed.engine)
    assert steered.preset_tokens == fixed.drafter.fixed_tokens
    assert load_deployment(["--preset=qwen3-8b-dflash", "--spec-model=x"], {}).preset_tokens is None


def test_serve_sets_the_environment_but_no_opt_in(monkeypatch, caplog):
    caplog.set_level("INFO", "app")
    monkeypatch.setenv("VLLM_ROCM_USE_AITER_MOE", "0")
    preflight(load_deployment(["--preset=minimax-m3-mxfp8-eagle3", "--skip-check"], {}))
    assert (os.environ["VLLM_ROCM_USE_AITER"], os.environ["VLLM_ROCM_USE_AITER_MOE"]) == ("1", "0")
    assert "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION" not in os.environ
    assert "INT4, which changes the numerics" in caplog.text


@pytest.mark.parametrize("model", ["Qwen/Qwen3-8B", "qwen3-8b", "/models/Qwen3-8B-FP8/"])
def test_the_list_shows_the_losing_figures_and_whose_they_are(draftgate, model):
    text = draftgate("presets", model).out
    assert re.findall(r"^qwen\S+", text, re.M) == [
        f"qwen3-8b-{m}" for m in ("eagle3", "dflash", "dspark")
    ]
    assert all(words in text for words in ("0.88-1.17x", "AMD and Embedded LLM", "--trust-remote"))


def test_json_and_a_model_with_no_preset(draftgate):
    listed = {p["name"]: p for p in json.loads(draftgate("presets", "--json").out)["presets"]}
    assert len(listed) == 28
    measured, unmeasured = listed["qwen3-8b-dspark"], listed["glm-4.7-fp8-mtp"]
    assert (measured["speedup"], measured["speedup_any_k"]) == ([1.15, 1.63], [0.73, 1.63])
    assert (unmeasured["speedup"], unmeasured["speedup_any_k"]) == (None, None)
    assert "vLLM blog" in measured["source"]
    assert unmeasured["source"].endswith("recipes/blob/main/models/zai-org/GLM-4.7.yaml")
    assert json.loads(draftgate("presets", "falcon", "--json").out)["presets"] == []
    assert "ngram fits any model" in draftgate("presets", "falcon").out


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "llama-3.1-8b-instruct-dflash"),
        ("deepseek", "deepseek-(v3.2|v4-flash)-mtp"),
        ("GLM", "glm-(4.7|5.1)-fp8-mtp"),
        ("mistralai/Mistral-Small-4-119B-2603-NVFP4", "mistral-small-4-119b-eagle"),
        ("gpt-oss", "gpt-oss-20b-dflash"),
    ],
)
def test_a_preset_with_no_speed_up_shows_its_source_and_credits_no_one(draftgate, model, names):
    table, notes = draftgate("presets", model).out.split("\n\n", 1)
    rows = table.splitlines()[1:]
    assert len(rows) == names.count("|") + 1
    for row in rows:
        assert re.match(rf"{names} +\d \w+ +\d +- +- ", row)
        assert f"{row.split()[0]}: https://github.com/" in notes
    assert "AMD" not in notes


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_each_supported_vllm_has_every_presets_flags_and_method(check, release):
    for name, preset in presets().items():
        # `check` does not read a bucket, so it judges the names alone.
        drafter = ["--spec-model=s3://bucket/drafter"] if "model" in preset.drafter else []
        argv = ["s3://bucket/target", f"--preset={name}", *drafter, f"--vllm-version={release}"]
        assert check(*argv, "--platform=rocm").code == 0, name


@pytest.mark.parametrize("name", presets())
def test_nothing_in_a_preset_keeps_its_k_fixed(check, checkpoints, name):
    """On a tiny target, since only the preset's own settings are in question."""
    own = presets()[name].drafter
    head = checkpoints / ("dspark" if own["method"] == "dspark" else "eagle")
    drafter = [f"--spec-model={head}"] * ("model" in own)
    checked = check(checkpoints / "mimo", f"--preset={name}", *drafter, "--spec-tokens=auto")
    assert "K will follow the load" in checked.said("ok")
