"""The key file, and the settings of the limits."""

import re

import pytest

from app.cli.serve import HELP
from app.config import load_deployment
from app.config.deployment import Server
from app.config.keys import read_keys
from app.errors import UsageError
from tests.support import ROOT, as_saved

KEYS = "# Team A\nsk-One#1\n  sk-two==\t\n"


@pytest.mark.parametrize("way", as_saved(KEYS))
def test_a_key_file_reads_the_same_however_it_was_saved(write, way):
    assert read_keys(write(as_saved(KEYS)[way])) == ["sk-One#1", "sk-two=="]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no key"),
        ("# s3cret\n\n", "holds no key"),
        ("a\ns3cret # Team A\n", "line 2: a key has no spaces"),
        ("s3cret\u200b", "line 1"),
        (b"a\ns3cret\xff", "line 2: this is not UTF-8"),
    ],
)
def test_a_wrong_key_file_opens_nothing_and_shows_no_key(write, text, message):
    with pytest.raises(UsageError, match=message) as error:
        read_keys(write(text))
    assert "s3cret" not in str(error.value)


def test_a_key_under_server_is_shown_its_place_and_not_repeated(write):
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
