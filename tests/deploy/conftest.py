import os
from unittest import mock

import pytest

from app.config import load_deployment
from testkit.tiny_model import write_tiny_model
from tests.support import ENVIRON


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """It has an attention head for each of two tensor-parallel workers."""
    return write_tiny_model(tmp_path_factory.mktemp("tiny"), heads=2)


@pytest.fixture
def accepted(monkeypatch):
    """What `draftgate serve` and then vLLM's parser make of a container's command."""
    from app.engine.config.arguments import make_parser, parse_arguments

    def accepted(command, environment, folder):
        monkeypatch.chdir(folder)
        with mock.patch.dict(os.environ, ENVIRON | environment, clear=True):
            deployment = load_deployment(command, os.environ)
            return deployment, parse_arguments(deployment, make_parser())

    return accepted
