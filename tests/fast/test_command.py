import subprocess
import sys

import pytest

from tests.support import DRAFTGATE, ENVIRON

SLOW_TO_IMPORT = {"vllm", "torch", "fastapi", "pydantic", "httpx", "uvicorn"}


@pytest.mark.parametrize(
    "command",
    [
        [],
        ["serve"],
        ["serve", "m", "-tp", "2"],
        ["bench"],
        ["check"],
        ["presets"],
        ["tune"],
        ["train"],
        ["verify"],
        ["swap"],
    ],
)
def test_help_imports_nothing_slow(command):
    argv = [sys.executable, "-X", "importtime", DRAFTGATE, *command, "--help"]
    result = subprocess.run(argv, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith("usage: draftgate")
    assert "argparse" in imported
    assert not imported & SLOW_TO_IMPORT


def test_with_no_vllm_serve_says_how_to_get_one(draftgate, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    outcome = draftgate("serve", "m")
    assert outcome.code == 1
    assert all(word in outcome.err for word in ("not installed", "ROCm", "CUDA", "CPU"))


def test_wrong_input_is_one_line_and_exit_2(draftgate, write):
    outcome = draftgate("serve", "--config", write("drafer: ngram"))
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert draftgate("srve").code == draftgate().code == 2


def test_a_name_that_the_locale_cannot_show_is_escaped():
    environ = ENVIRON | {"PYTHONIOENCODING": "ascii"}
    assert rb"mod\xe8le" in subprocess.check_output([DRAFTGATE, "presets", "modèle"], env=environ)
