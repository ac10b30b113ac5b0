"""How pytest-xdist shares the tests out: each group runs on one worker, the longest first."""

import pytest

# The tests that share engines with a real model, by the fixture that they use.
_BY_FIXTURE = {"steered": "steered", "plain": "fixed-k", "ngram": "fixed-k", "drafting": "fixed-k"}
# In these modules, every other test starts engines of its own.
_UNSHARED = ("test_tune", "test_train", "test_start_and_stop", "test_steering", "test_fallback")
# Prefixes of groups, the longest first. The rest follow, with tests/fast at the end.
_FIRST = (
    "fixed-k",
    "steered",
    "qwen3",
    "engine/test_train",
    "engine/test_tune",
    "engine/test_gpu",
    "gemma4",
    "mimo",
    "engine/test_floors",
    "engine/test_guards",
    "engine/test_keys",
    "deploy/test_router",
    "deploy/test_monitoring",
    "engine/",
)


def group_of(item):
    if marker := item.get_closest_marker("xdist_group"):
        return marker.args[0]
    for fixture, group in _BY_FIXTURE.items():
        if fixture in item.fixturenames:
            return group
    module = f"{item.path.parent.name}/{item.path.stem}"
    if item.path.parent.name == "engine" and item.path.stem in _UNSHARED:
        return f"{module}/{item.originalname}"
    return module


def _position(item):
    group = group_of(item)
    rank = next((n for n, prefix in enumerate(_FIRST) if group.startswith(prefix)), len(_FIRST))
    # One engine with a drafter runs at a time, so the tests of each are kept together.
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if group == "steered":
        return rank, item.path.name, parameters.get("drafter", "draft-model")
    return rank, "", parameters.get("drafting", "ngram")


def pytest_configure(config):
    # xdist registers it too, but is not loaded in the run at the oldest dependencies.
    config.addinivalue_line("markers", "xdist_group(name): tests that run on one worker")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group_of(item)))
    yield
    items.sort(key=_position)
