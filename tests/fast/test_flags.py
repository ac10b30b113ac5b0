import shlex

import pytest

from app.config import load_deployment
from app.config.flags import engine_options
from app.errors import UsageError
from drafters.releases import RELEASES

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
FILE = """\
model: from-file
drafter: {method: eagle3, model: head, num_speculative_tokens: 5}
server: {port: 1, host: file.test, metrics_window: 1}
"""


def load(line, **variables):
    return load_deployment(shlex.split(line), {f"DRAFTGATE_{k}": v for k, v in variables.items()})


def test_it_listens_on_loopback_unless_told_otherwise():
    assert load("m").server.host == "127.0.0.1"
    assert load("m --host 0.0.0.0").server.host == "0.0.0.0"


@pytest.mark.parametrize(
    "flags",
    [
        "--spec-method ngram --spec-tokens 3",
        "--spec_method=NGRAM --spec_tokens=9 --spec-tok 3",
        """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'""",
        """-sc '{"method": "ngram"}' --spec-tokens 3""",
        "--speculative-config.method ngram -sc.num_speculative_tokens=3",
    ],
)
def test_every_spelling_that_vllm_takes_chooses_the_drafter(flags):
    deployment = load(f"m {flags}")
    assert deployment.drafter.speculative_config() == NGRAM
    assert deployment.engine_flags == ()


def test_the_flags_of_vllm_pass_through_in_their_order():
    deployment = load("m -tp 2 --port 9 --served-model-name a b -cc.mode=0 --model-impl vllm")
    assert (deployment.model, deployment.server.port) == ("m", 9)
    assert shlex.join(deployment.engine_flags) == (
        "-tp 2 --served-model-name a b -cc.mode=0 --model-impl vllm"
    )


@pytest.mark.parametrize(
    "line",
    [
        "--enforce-eager m --seed 1",
        "--no-enable-prefix-caching m",
        "--seed -1 m",
        "--max_num_seq 4 m",
        "-tp=2 m",
        "-O3 m",
        "-O 3 m",
        "-cc.mode 0 m",
        "--served-model-name a b --port 9 m",
    ],
)
def test_the_model_is_found_among_the_flags_of_vllm(line):
    deployment = load(line, MODEL="weaker")
    assert deployment.model == "m"
    assert "m" not in deployment.engine_flags


def test_an_unknown_flag_keeps_its_words_for_vllm():
    assert load("m --from-a-newer-vllm a b").engine_flags == ("--from-a-newer-vllm", "a", "b")


def test_dotted_flags_are_read_as_vllm_reads_them(write):
    file = write("hf-overrides.a.b: 1\nno-trust-remote-code: false\nseed: 1")
    line = "--seed 2 --hf-overrides.a.c 2K --hf-overrides.d+ x,y --hf-overrides.d+=z"
    assert engine_options(load(f"m --config {file} {line}"), RELEASES[-1]) == {
        "seed": 2,
        "trust_remote_code": True,
        "hf_overrides": {"a": {"b": 1, "c": 2048}, "d": ["x", "y", "z"]},
    }
    assert load("m -sc.a.b 1 -sc.a.c x").drafter.options == {"a": {"b": 1, "c": "x"}}


def test_flags_beat_variables_which_beat_the_file(write):
    server = load("--port 3", CONFIG=write(FILE), PORT="2", METRICS_WINDOW="2").server
    assert (server.port, server.metrics_window, server.host) == (3, 2, "file.test")


def test_a_new_k_keeps_the_drafter_and_a_new_method_replaces_it(write):
    config = f"--config {write(FILE)}"
    kept = {"method": "eagle3", "model": "head", "num_speculative_tokens": 2}
    assert load(config, SPEC_TOKENS="2").drafter.speculative_config() == kept
    assert load(f"{config} --spec-method ngram").drafter.model is None
    assert load(f"{config} --spec-method none").drafter.speculative_config() is None


def test_what_compose_and_kubernetes_set_by_themselves_is_passed_over(caplog):
    deployment = load("m", PORT="tcp://10.0.0.1:80", SERVICE_HOST="10.0.0.1", SPEC_METHOD="")
    assert deployment.model_dump() == load("m").model_dump()
    assert not caplog.text


def test_a_misspelt_variable_gets_a_warning(caplog):
    load("m", SPEC_TOKEN="3")
    assert "Did you mean 'DRAFTGATE_SPEC_TOKENS'" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --port", "--port needs a value"),
        ("m --port http", "--port: .*cannot be 'http'"),
        ("a b", "Name one model"),
        ("a --enforce-eager true", "Both 'a' and 'true'"),
        ("m -sc.a 1 -sc.a.b 2", "a already has a plain value"),
        ("m -sc {method:ngram}", "not valid JSON"),
        ("m -sc [1]", "is a JSON object"),
        ("""m -sc '{"method": "mtp"}' --spec-method ngram""", "already set by -sc"),
        ("m --spec-method ngram --spec-model other", "--spec-model: .*uses no checkpoint"),
    ],
)
def test_a_wrong_command_line_names_the_flag(line, message):
    with pytest.raises(UsageError, match=message):
        load(line)


def test_a_key_stays_out_of_the_repr():
    assert "s3cret" not in repr(load("m --api-key s3cret", API_KEY="s3cret"))
