"""Real engines. A start takes most of a minute, so three are shared by all the tests."""

import contextlib
import json
from importlib.util import find_spec

import pytest

from scripts import models
from testkit.tiny_model import write_tiny_model
from tests.engine.gateway import OTHER_MODEL, REASONING, TARGET, starting
from tests.support import DRAFTGATE

# float32, because in bfloat16 the width of a step can tip a near tie between two tokens.
DEPLOYMENT = f"""\
version: 1
model: {TARGET}
engine:
  dtype: float32
  max_model_len: 1024
  max_num_seqs: 32
  kv_cache_memory_bytes: {640 << 20}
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
    # The larger model drafts here, so that all three engines have the same quick target.
    "draft_model": f"{{method: draft-model, model: {OTHER_MODEL}, num_speculative_tokens: 2}}",
}


def start(tmp_path_factory, drafter):
    for name in (TARGET, OTHER_MODEL):
        models.download(name)
    folder = tmp_path_factory.mktemp("gateway")
    (folder / "deployment.yaml").write_text(f"{DEPLOYMENT}  {drafter}\n")
    return starting([DRAFTGATE, "serve", "--config", "deployment.yaml", "--port={port}"], folder)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A start keeps only one core busy, so all three start together."""
    with contextlib.ExitStack() as stack:
        gateways = {n: stack.enter_context(start(tmp_path_factory, d)) for n, d in DRAFTERS.items()}
        for gateway in gateways.values():
            gateway.server.wait_for("/ready")
        yield gateways


@pytest.fixture(scope="session")
def plain(shared):
    return shared["plain"]


@pytest.fixture(scope="session")
def ngram(shared):
    return shared["ngram"]


@pytest.fixture(scope="session")
def draft_model(shared):
    return shared["draft_model"]


@pytest.fixture
def suffix(tmp_path_factory):
    if find_spec("arctic_inference") is None:
        pytest.skip("arctic-inference is not installed; `make suffix` builds it")
    with start(tmp_path_factory, "{method: suffix, num_speculative_tokens: 4}") as gateway:
        gateway.server.wait_for("/ready")
        yield gateway


@pytest.fixture(params=["ngram", "draft_model"])
def drafting(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))
