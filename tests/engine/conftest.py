"""Real engines. A start takes half a minute, so a group of tests (parallel.py) shares them."""

import contextlib
import json
from dataclasses import dataclass
from importlib.util import find_spec

import pytest

from app.errors import DraftgateError
from scripts import models
from testkit.tiny_model import write_tiny_model
from tests.engine.gateway import (
    FAULTS,
    PLUGINS,
    REASONING,
    TARGET,
    Gateway,
    Reference,
    moving,
    starting,
)
from tests.engine.pruned import write_pruned
from tests.parallel import group_of
from tests.support import DRAFTGATE

# The dtype is float32 because, in bfloat16, a step's width can tip a near tie between two tokens.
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
# Each cache holds a block of 128 tokens for each of the 32 sequences, and a few more.
KV_CACHE = {"plain": "256M", "ngram": "256M", "draft_model": "450M"}
_ENGINES = pytest.StashKey()


@dataclass
class _Running:
    recipe: tuple
    gateway: Gateway
    stack: contextlib.ExitStack
    was_ready: bool = False


class Engines:
    """The engines that outlive a test. The slot "plain" has no drafter, and "drafting" has one."""

    def __init__(self, tmp_path_factory):
        self._tmp_path_factory = tmp_path_factory
        self._running = {}
        # There is a limit because a fault that ends every engine would cost a start for each test.
        self._restarts_left = 3

    def get(self, slot, command, files, **options):
        """The engine in this slot is replaced if it was started in another way, or has died."""
        recipe = command, files, options
        if slot in self._running and self._running[slot].recipe != recipe:
            self.stop(slot)
        if slot not in self._running:
            folder, stack = self._tmp_path_factory.mktemp(slot), contextlib.ExitStack()
            for name, text in files.items():
                (folder / name).write_text(text)
            gateway = stack.enter_context(starting(command, folder, **options))
            self._running[slot] = _Running(recipe, gateway, stack)
        running = self._running[slot]
        try:
            running.gateway.server.wait_for("/ready")
        except DraftgateError:
            if not (running.was_ready and self._restarts_left):
                raise
            # An earlier test ended the engine. That test has failed for it, and this one need not.
            self._restarts_left -= 1
            self.stop(slot)
            return self.get(slot, command, files, **options)
        running.was_ready = True
        return running.gateway

    def stop(self, *slots):
        for slot in slots or list(self._running):
            self._running.pop(slot).stack.close()


@pytest.fixture(scope="session")
def engines(pytestconfig, tmp_path_factory):
    engines = pytestconfig.stash[_ENGINES] = Engines(tmp_path_factory)
    yield engines
    engines.stop()


@pytest.fixture(scope="session")
def real_model():
    """The folder of TARGET, which is downloaded first because the engines run offline."""
    models.download(TARGET)
    return models.local_copy(TARGET)


@pytest.hookimpl(trylast=True)  # The fixtures' own teardown comes first, and may use the engine.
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
def plain(engines, real_model):
    return with_fixed_k(engines, "plain", client=Reference)


@pytest.fixture
def ngram(engines, real_model):
    return with_fixed_k(engines, "ngram", FAULTS, "--record=traffic", PYTHONPATH=PLUGINS)


@pytest.fixture(scope="session")
def pruned_target(real_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pruned") / "model"
    return write_pruned(real_model, folder, dropped=(8, 12, 16, 20))


@pytest.fixture
def draft_model(engines, pruned_target):
    flags = [FAULTS, f"--spec-model={pruned_target}"]
    return with_fixed_k(engines, "draft_model", *flags, PYTHONPATH=PLUGINS)


@pytest.fixture
def drafter():
    """The drafter of `steered`, unless a test is parametrized with another."""
    return "draft-model"


@pytest.fixture
def steered(engines, real_model, drafter):
    """Gives the engine that runs a command under `moving`, with the named switches on."""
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
