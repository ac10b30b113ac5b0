import gc
import logging
import os
from dataclasses import dataclass
from unittest import mock

import pytest

# vLLM imports setuptools, which fails on Python 3.11 once a test has looked for pip.
import setuptools  # noqa: F401
from hypothesis import settings

from app.cli.main import main
from tests.support import ENVIRON

pytest_plugins = ["tests.parallel"]

# Each worker imports vLLM, which is quicker with fewer collections. See startup/sitecustomize.py.
gc.set_threshold(200_000, 50, 100)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _process_state_is_restored():
    """The command line and vLLM both change the environment and the loggers."""
    logger = logging.getLogger("app")
    with mock.patch.dict(os.environ, ENVIRON, clear=True):
        yield
    logger.handlers, logger.propagate = [], True
    # These hold a captured stream that is now closed, and would end a later test's server thread.
    for name in ("uvicorn", "uvicorn.access"):
        logging.getLogger(name).handlers = []


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def draftgate(capsys):
    """Run the command in this process."""

    def run(*argv):
        try:
            code = main([str(word) for word in argv])
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def write(tmp_path):
    def write(content, name="deployment.yaml"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write
