import contextlib
import re

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from app.config import load_deployment
from app.errors import UsageError
from tests.support import ROOT, as_saved

FILE = """\
version: 1
model: Qwen/Qwen3-8B
drafter:
  method: eagle3
  model: équipe/head
  num_speculative_tokens: 5
  attention_backend: TRITON_ATTN
engine:
  tensor_parallel_size: 2
server:
  port: 8001
"""
MEANING = {
    "version": 1,
    "preset": None,
    "model": "Qwen/Qwen3-8B",
    "drafter": {
        "method": "eagle3",
        "model": "équipe/head",
        "num_speculative_tokens": 5,
        "max_speculative_tokens": None,
        "lookup": None,
        "max_lookup_tokens": None,
        "draft_vocab_size": None,
        "attention_backend": "TRITON_ATTN",
    },
    "engine": {"tensor_parallel_size": 2},
    "server": {
        "host": "127.0.0.1",
        "port": 8001,
        "metrics_window": 60,
        "skip_check": False,
        "api_key_file": None,
        "no_auth": False,
        "close_metrics": False,
        "share_cache": False,
        "close_adapters": False,
        "max_body_bytes": 33_554_432,
        "max_total_body_bytes": None,
        "max_json_depth": 64,
        "max_json_items": 250_000,
        "max_json_numbers": 2_500_000,
        "max_n": 256,
        "max_prompts": 1024,
        "max_prompt_chars": None,
        "client_timeout": 120,
        "stall_timeout": 300,
        "log_format": None,
        "record": None,
        "record_sample_rate": 1,
        "record_max_bytes": 1 << 30,
        "learn": None,
        "learn_share": 0.1,
        "learn_min_gain": 0.01,
        "learn_buffer_bytes": None,
    },
}
FLAT = """\
model: Qwen/Qwen3-8B
port: 8001
tensor-parallel-size: 2
"""
SPECULATIVE = {
    "mapping": yaml.safe_dump({"speculative-config": MEANING["drafter"]}),
    "json text": """speculative_config: '{"method": "eagle3", "model": "équipe/head",
      "num_speculative_tokens": 5, "attention_backend": "TRITON_ATTN"}'""",
}


def load(path):
    return load_deployment(["--config", path], {})


def test_format_version_1_opens_whole(write):
    assert load(write(FILE)).model_dump() == MEANING


@pytest.mark.parametrize("way", as_saved(FILE))
def test_a_file_reads_the_same_however_it_was_saved(write, way):
    assert load(write(as_saved(FILE)[way])).model_dump() == MEANING


def test_letter_case_and_dashes_in_keys_mean_nothing(write):
    text = FILE.replace("drafter:", "Drafter:").replace("num_spec", "NUM-SPEC")
    assert load(write(text.replace("tensor_parallel_", "Tensor-Parallel-"))).model_dump() == MEANING


@pytest.mark.parametrize("way", SPECULATIVE)
def test_the_flat_yaml_of_vllm_means_the_same(write, way):
    assert load(write(FLAT + SPECULATIVE[way])).model_dump() == MEANING


@pytest.mark.parametrize(
    ("right", "wrong", "line"),
    [
        ("version", "verison", 1),
        ("model", "modle", 2),
        ("drafter", "drafer", 3),
        ("method", "methd", 4),
        ("num_speculative_tokens", "num_speculativ_tokens", 6),
        ("engine", "engin", 8),
        ("port", "prot", 11),
    ],
)
def test_a_misspelt_key_names_the_nearest_and_its_line(write, right, wrong, line):
    with pytest.raises(UsageError, match=f"line {line}: .*'{wrong}'.*Did you mean '{right}'"):
        load(write(FILE.replace(f"{right}:", f"{wrong}:", 1)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "version: 2", "line 1: .*format version 1, not 2.*Upgrade"),
        ("tokens: 5", "tokens: five", "line 6: .*cannot be 'five'"),
        ("tokens: 5", "tokens: yes", "line 6: .*should be auto, or a whole number"),
        ("tokens: 5", "tokens: 0", "line 6: .*set the method to none"),
        ("8001", "80001", "line 11: .*65535"),
        ("  port", "port", "line 11: .*belongs under `server`"),
        ("  tensor", "tensor", "line 9: .*belongs under `engine`"),
        ("  port", "\tport", "line 11: .*indent with spaces"),
        ("8001\n", "8001\n  port: 8002\n", "line 12: .*already set by .*line 11"),
        ("\n  port: 8001", " 8001", "line 10: `server` is a section"),
        ("  model: équipe/head\n", "", "line 4: .*needs a drafter checkpoint"),
        (FILE, "# nothing yet\n", "holds no settings"),
    ],
)
def test_a_wrong_file_gets_the_place_the_cause_and_the_cure(write, old, new, message):
    with pytest.raises(UsageError, match=message):
        load(write(FILE.replace(old, new)))


def test_a_file_that_cannot_be_read_says_why(write, tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        load(str(tmp_path / "missing.yaml"))
    with pytest.raises(UsageError, match="line 5: this is not UTF-8"):
        load(write(FILE.encode("cp1252")))


@pytest.mark.parametrize("name", ["rocm", "cpu-ngram", "cpu-draft-model"])
def test_every_shipped_deployment_has_a_drafter_with_auto_and_the_lookup_by_default(name):
    drafter = load(str(ROOT / f"deploy/{name}.yaml")).drafter
    assert drafter.method not in (None, "none")
    assert (drafter.num_speculative_tokens, drafter.lookup) == (None, None)


KEYS = st.sampled_from(
    [*MEANING, *MEANING["drafter"], *MEANING["server"], "speculative_config", "spec_tokens", "", 1]
)
SCALARS = st.sampled_from([None, True, 0, 1, -1, 2.5, "", "ngram", "{", "[1]", '{"method": 1}'])
VALUES = st.recursive(SCALARS, lambda v: st.lists(v, max_size=2) | st.dictionaries(KEYS, v))


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_yaml_is_a_deployment_or_a_usage_error(write, document):
    with contextlib.suppress(UsageError):
        assert load(write(yaml.safe_dump(document, sort_keys=False))).version == 1


def from_text(write, text):
    return load_deployment(["--config", write(text)], {})


@pytest.mark.parametrize("text", ["0123456", "3.10", "1_000", "0x1f", "12:30", "no", "2026-01-02"])
def test_a_text_option_keeps_its_text(write, text):
    deployment = from_text(
        write,
        f"model: {text}\ndrafter:\n  model: {text}\n  revision: {text}\nengine:\n"
        f"  api_key: {text}\n  served_model_name: [a, {text}]\n  revision: {text}\n",
    )
    assert deployment.model == deployment.drafter.model == text
    assert deployment.drafter.options == {"revision": text}
    assert deployment.engine == {
        "api_key": text,
        "served_model_name": ["a", text],
        "revision": text,
    }
    assert from_text(write, f"served-model-name: {text}").engine == {"served_model_name": text}


def test_other_options_keep_their_type(write):
    text = "seed: 1_000\nenforce_eager: no\nhf_token: yes\nhf_overrides: {a: 0.50}\nrevision:"
    expected = {"seed": 1000, "enforce_eager": False, "hf_token": True, "hf_overrides": {"a": 0.5}}
    assert from_text(write, text).engine == expected


@pytest.mark.parametrize("drafter", ["off", "Off", "false", "'off'", "{method: off}"])
def test_a_drafter_is_turned_off_in_one_word(write, drafter):
    deployment = from_text(write, f"preset: qwen3-8b-dspark\ndrafter: {drafter}")
    assert deployment.drafter.speculative_config() is None


@pytest.mark.parametrize("use", ["engine: *common", "engine:\n  <<: *common", "<<: *common"])
def test_an_x_key_holds_anchors(write, use):
    text = f"x-engine: &common\n  seed: 1\nmodel: m\n{use}"
    assert from_text(write, text).engine == {"seed": 1}


def aliases(first, item, levels):
    lines = (f"x-{n + 1}: &a{n + 1} {item.replace('*', f'*a{n}')}" for n in range(levels))
    return "\n".join([f"x-0: &a0 {first}", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 5000, "line 1: this is nested more than 32 deep"),
        ("".join(f"{' ' * n}a:\n" for n in range(600)), "line 32.*32 deep"),
        (aliases("a", "[*]", 2000), "32 deep"),
        (aliases("a", "[*, *, *, *, *, *, *, *, *]", 9), "line 6.*20,000 values"),
        (aliases("{a: 1}", "{<<: [*, *, *, *, *, *, *, *, *]}", 9), "20,000 values"),
        (aliases("a" * 9999, "[*, *, *, *, *, *, *, *, *]", 3), "1 MiB of text"),
        ("a: &a [*a]", "contains itself"),
        ("#" * (2 << 20), "over 1 MiB"),
        (f"speculative_config: '{'[' * 5000}'", "nested too deeply"),
    ],
    ids=range(9),
)
def test_a_file_past_a_limit_is_refused(draftgate, write, text, message):
    outcome = draftgate("tune", "m", "--config", write(text), "--workload=chat", "--out=unused")
    assert outcome.code == 2
    assert re.search(message, outcome.err)
