"""Each way in which `make run` can fail gets one sentence."""

import socket
import subprocess
import sys

import pytest

from app.config import load_deployment
from app.errors import DraftgateError
from app.utils.hardware import GIB
from scripts import trial
from tests.support import ENVIRON, ROOT


@pytest.fixture
def nobody_there():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}"


def refusal(argv, **variables):
    environ = {k: v for k, v in ENVIRON.items() if not k.startswith(("PIP_", "HF_"))} | variables
    result = subprocess.run(argv, cwd=ROOT, env=environ, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    return result.stderr


def test_the_pair_is_the_default_and_one_variable_changes_the_model():
    pair = load_deployment(trial.serve_arguments("", []), {})
    assert pair.model == "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    assert pair.drafter.model == "HuggingFaceTB/SmolLM2-135M-Instruct"
    other = load_deployment(trial.serve_arguments("small", ["--port", "9"]), {})
    assert (other.model, other.drafter.method, other.server.port) == ("small", "ngram", 9)


def test_too_little_memory_names_the_smaller_model():
    trial.check_memory("big", 3 * GIB, 8 * GIB)
    with pytest.raises(DraftgateError, match=r"4\.0 GiB is available.*make run MODEL=.*360M"):
        trial.check_memory("big", 3 * GIB, 4 * GIB)


@pytest.mark.parametrize(
    ("program", "answer", "message"),
    [
        ("uname", "Darwin arm64", "needs Linux on x86-64 and this is Darwin arm64"),
        ("getconf", "glibc 2.17", "needs glibc 2.28"),
        ("python3", "3.9.2", "python3 is 3.9.2"),
    ],
)
def test_an_unsupported_machine_is_refused_before_any_install(tmp_path, program, answer, message):
    (tmp_path / program).write_text(f"#!/bin/sh\necho {answer}\n")
    (tmp_path / program).chmod(0o755)
    argv = ["bash", "scripts/install.sh", tmp_path / "venv"]
    assert message in refusal(argv, PATH=f"{tmp_path}:{ENVIRON['PATH']}", PYTHON="python3")
    assert not (tmp_path / "venv").exists()


def test_no_network_for_the_packages(tmp_path, nobody_there):
    argv = ["bash", "scripts/install.sh", tmp_path / "venv"]
    pip = {"PIP_INDEX_URL": nobody_there, "PIP_CONFIG_FILE": "/dev/null", "no_proxy": "*"}
    assert "Cannot reach the package index" in refusal(argv, PYTHON=sys.executable, **pip)


def test_no_network_for_the_models(tmp_path, nobody_there):
    argv = [sys.executable, "-m", "scripts.trial"]
    text = refusal(argv, HF_ENDPOINT=nobody_there, HF_HOME=str(tmp_path), no_proxy="*")
    assert "Cannot reach Hugging Face" in text
