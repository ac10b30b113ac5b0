"""Real engines. A start takes half a minute, so a group of tests (parallel.py) shares them."""

import contextlib
import json
from importlib.util import find_spec

import pytest

from scripts import models
from testkit.tiny_model import write_tiny_model
from tests.engine.gateway import (
    FAULTS,
    PLUGINS,
    REASONING,
    TARGET,
    Reference,
    moving,
    starting,
)
from tests.engine.pruned import write_pruned
from tests.parallel import group_of
from tests.support import DRAFTGATE

# float32, because in bfloat16 the width of a step can tip a near tie between two tokens.
DEPLOYMENT = f"""\
version: 1
model: {TARGET}
engine:
  dtype: float32
  max_model_len: 1024
  max_num_seqs: 32
  enable_auto_tool_choice: true
  tool_call_parser: hermes
  reasoning_config: {json.dumps(REASONING)}
server:
  metrics_window: 3600
drafter:
"""
DRAFTERS = {
    "plain": "method: none",
    "ngram": "{method: ngram, num_speculative_tokens: 3, "
    "prompt_lookup_min: 2, prompt_lookup_max: 4}",
    "draft_model": "{method: draft-model, num_speculative_tokens: 2}",
}
# A block of 128 tokens for each of the 32 sequences, and a few more.
KV_CACHE = {"plain": "256M", "ngram": "256M", "draft_model": "450M"}
_ENGINES = pytest.StashKey()


class Engines:
    """Those that run between tests: one with no drafter and one with, each in its slot."""

    def __init__(self, tmp_path_factory):
        self._tmp_path_factory = tmp_path_factory
        self._running = {}

    def get(self, slot, command, files, **options):
        """The engine in this slot is replaced if it was started with another command."""
        if slot in self._running and self._running[slot][0] != command:
            self.stop(slot)
        if slot not in self._running:
            folder, stack = self._tmp_path_factory.mktemp(slot), contextlib.ExitStack()
            for name, text in files.items():
                (folder / name).write_text(text)
            gateway = stack.enter_context(starting(command, folder, **options))
            self._running[slot] = command, gateway, stack
        gateway = self._running[slot][1]
        gateway.server.wait_for("/ready")
        return gateway

    def stop(self, *slots):
        for slot in slots or list(self._running):
            self._running.pop(slot)[2].close()


@pytest.fixture(scope="session")
def engines(pytestconfig, tmp_path_factory):
    models.download(TARGET)
    engines = pytestconfig.stash[_ENGINES] = Engines(tmp_path_factory)
    yield engines
    engines.stop()


@pytest.hookimpl(trylast=True)  # After the fixtures' own teardown, which may use the engine.
def pytest_runtest_teardown(item, nextitem):
    """An engine holds 2 GB or more, so it ends with its group and not with the session."""
    if nextitem and group_of(nextitem) != group_of(item) and _ENGINES in item.config.stash:
        item.config.stash[_ENGINES].stop()


def with_fixed_k(engines, name, *flags, **options):
    command = [DRAFTGATE, "serve", "--config", f"{name}.yaml", "--port={port}", *flags]
    command += [f"--kv-cache-memory-bytes={KV_CACHE[name]}"]
    files = {f"{name}.yaml": f"{DEPLOYMENT}  {DRAFTERS[name]}\n"}
    return engines.get("plain" if name == "plain" else "drafting", command, files, **options)


@pytest.fixture
def plain(engines):
    return with_fixed_k(engines, "plain", client=Reference)


@pytest.fixture
def ngram(engines):
    return with_fixed_k(engines, "ngram", FAULTS, "--record=traffic", PYTHONPATH=PLUGINS)


@pytest.fixture(scope="session")
def pruned_target(engines, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pruned") / "model"
    return write_pruned(models.local_copy(TARGET), folder, dropped=(8, 12, 16, 20))


@pytest.fixture
def draft_model(engines, pruned_target):
    return with_fixed_k(engines, "draft_model", f"--spec-model={pruned_target}")


@pytest.fixture
def drafter():
    """That of `steered`, unless a test is parametrized with another."""
    return "draft-model"


@pytest.fixture
def steered(engines, drafter):
    """Gives the engine that runs this command under `moving`, with these of its switches on."""
    if drafter == "suffix" and find_spec("arctic_inference") is None:
        pytest.skip("arctic-inference is not installed; `make suffix` builds it")

    def steered(command, *switches):
        return engines.get("drafting", command, dict.fromkeys(switches, ""), **moving())

    return steered


@pytest.fixture(params=["ngram", "draft_model"])
def drafting(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))
