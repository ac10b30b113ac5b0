"""Keys from flags and variables, and the settings of the limits."""

import re

import pytest

from app.cli.serve import HELP
from app.config import load_deployment
from app.config.deployment import Server
from app.config.keys import read_admin_key
from app.errors import UsageError
from tests.support import ROOT


def test_a_key_under_server_gets_a_hint_that_does_not_quote_it(write):
    with pytest.raises(UsageError, match="belongs under `engine`") as error:
        load_deployment(["--config", write("model: m\nserver:\n  api_key: s3cret\n")], {})
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize(
    ("flags", "environ", "expected"),
    [
        (["--max-body-bytes", "2MiB"], {}, {"max_body_bytes": 2 << 20}),
        ([], {"DRAFTGATE_MAX_BODY_BYTES": "1000"}, {"max_body_bytes": 1000}),
        (["--close-metrics", "--max-n=4"], {}, {"close_metrics": True, "max_n": 4}),
        ([], {"VLLM_MAX_COMPLETION_PROMPTS": "5000"}, {"max_prompts": 5000}),
        ([], {"VLLM_MAX_N_SEQUENCES": "9", "DRAFTGATE_MAX_N": "8"}, {"max_n": 8}),
        (["--api-key", "k"], {}, {}),
    ],
)
def test_a_setting_reaches_the_server(flags, environ, expected):
    server = load_deployment(["m", *flags], environ).server
    assert server.model_dump(exclude_unset=True) == expected


@pytest.mark.parametrize(
    "flag", ["--max-n=0", "--max-body-bytes=big", "--max-body-bytes=0", "--log-format=xml"]
)
def test_a_wrong_limit_names_its_flag(flag):
    with pytest.raises(UsageError, match=f"^{flag.partition('=')[0]}: .* cannot be"):
        load_deployment(["m", flag], {})


@pytest.mark.parametrize("name", Server.model_fields)
def test_every_server_setting_is_in_the_help_and_the_manual(name):
    manual = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    flag = rf"--{name.replace('_', '-')}[ `]"
    assert re.search(flag, HELP)
    assert re.search(flag, manual)


@pytest.mark.parametrize(
    ("flags", "file", "environ", "message"),
    [
        (["--api-key", ""], "", {"DRAFTGATE_API_KEY": "s3cret"}, "--api-key: the key is empty"),
        (["--api-key="], "", {}, "is empty"),
        (["--api_key", "s3cret", " "], "", {}, "is empty"),
        (["--api-k", "", "--seed=1"], "", {}, "is empty"),
        (["--api-key", "--port=1"], "", {}, "is empty"),
        (["--api-key", "None"], "", {}, "placeholder"),
        (["--api-key-file", ""], "", {}, "api_key_file cannot be"),
        ([], "api_key:", {}, "line 2: the key is empty"),
        ([], 'api_key: ""', {"VLLM_API_KEY": "s3cret"}, "line 2: the key is empty"),
        ([], "api_key: []", {}, "is empty"),
        ([], "api_key: [s3cret, null]", {}, "is empty"),
        ([], "api_key: s3cret\napi_key:", {}, "line 3: the key is empty"),
        ([], "api_key: {s3cret}", {}, "one line of text"),
        ([], "server:\n  api_key_file:", {}, "line 3: server.api_key_file cannot be"),
        ([], "api_key: ${API_KEY}", {"API_KEY": "s3cret"}, "line 2.*set DRAFTGATE_API_KEY"),
        ([], "engine:\n  api_key: sk-${KEY:-s3cret}", {}, "line 3.*placeholder"),
        ([], "api_key: $API_KEY", {}, "placeholder"),
        ([], "api_key: '{{ key }}'", {}, "placeholder"),
        ([], "", {"DRAFTGATE_API_KEY": "$(API_KEY)"}, "DRAFTGATE_API_KEY.*placeholder"),
        ([], "", {"DRAFTGATE_API_KEY": "\n"}, "DRAFTGATE_API_KEY: the key is empty"),
        ([], "", {"DRAFTGATE_API_KEY_FILE": " "}, "is empty"),
        ([], "", {"VLLM_API_KEY": " "}, "VLLM_API_KEY: the key is empty"),
        ([], "", {"DRAFTGATE_KEY": "s3cret"}, "Rename it DRAFTGATE_API_KEY,"),
        ([], "", {"DRAFTGATE_API_KEYS": "s3cret"}, "Rename it DRAFTGATE_API_KEY,"),
        ([], "", {"draftgate_api_key": "s3cret"}, "Rename it DRAFTGATE_API_KEY,"),
        ([], "", {"DRAFGATE_API_KEY": "s3cret"}, "Rename it DRAFTGATE_API_KEY,"),
    ],
)
def test_a_mistake_in_a_key_refuses_the_start(write, flags, file, environ, message):
    with pytest.raises(UsageError, match=message) as error:
        load_deployment(["--config", write(f"model: m\n{file}"), *flags], environ)
    assert "s3cret" not in str(error.value)


def test_a_placeholder_is_refused_as_the_admin_key():
    with pytest.raises(UsageError, match=r"DRAFTGATE_ADMIN_KEY.*placeholder"):
        read_admin_key({"DRAFTGATE_ADMIN_KEY": "${ADMIN}"})


@pytest.mark.parametrize("key", ["k$ey #1", "$2b$12$abc", "$ecret", "a{b}", "50%", "$A1b2"])
def test_a_key_may_hold_punctuation(key):
    assert load_deployment(["m"], {"DRAFTGATE_API_KEY": key}).engine["api_key"] == key


def test_a_deployment_can_leave_the_key_unset_on_purpose(write):
    unset = {"OPENAI_API_KEY": "a", "DRAFTGATE_ADMIN_KEY": "b"}
    unset["DRAFTGATE_KEYS_SERVICE_HOST"] = "127.0.0.1"
    assert load_deployment(["--config", write("model: m\napi_key: null")], unset).engine == {}
