"""A pytest plug-in that marks the slow tests, and shares all tests out among xdist's workers.

Tests that share an engine form a group, which runs on one worker. The longest groups start first.
"""

import pytest

from tests.suites import module_of, parameters_of, slow_suite_of

# The groups that share engines with a real model, by the fixture that their tests use.
_BY_FIXTURE = {"steered": "steered", "plain": "fixed-k", "ngram": "fixed-k", "drafting": "fixed-k"}
# In these modules, a test with none of those fixtures starts its own engines, so it is a group.
_UNSHARED = (
    "test_tune",
    "test_train",
    "test_start_and_stop",
    "test_steering",
    "test_fallback",
)
# Prefixes of the groups' names, the longest group first. Others follow, with tests/fast last.
_FIRST = (
    "steered",
    "fixed-k",
    "qwen3",
    "engine/test_learning",
    "engine/test_train",
    "engine/test_tune",
    "engine/test_gpu",
    "gemma4",
    "mimo",
    "engine/test_tensor_parallel",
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
    if item.path.parent.name == "engine" and item.path.stem in _UNSHARED:
        return f"{module_of(item)}/{item.originalname}"
    return module_of(item)


def _position(item):
    """A group runs one engine with a drafter at a time, so the tests of each are kept together."""
    group, parameters = group_of(item), parameters_of(item)
    rank = next((n for n, prefix in enumerate(_FIRST) if group.startswith(prefix)), len(_FIRST))
    if group == "steered":
        return rank, item.path.name, parameters.get("drafter", "draft-model")
    if module_of(item) == "engine/test_methods":
        return rank, item.path.name, parameters["case"]
    return rank, "", parameters.get("drafting", "ngram")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow(suite): left out of `make test` by tests/suites.py")
    # xdist registers this one too, but it is not loaded in the run at the oldest dependencies.
    config.addinivalue_line("markers", "xdist_group(name): tests that run on one worker")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """The marks go on before `-m` and xdist read them, and the sort comes after pytest's own."""
    for item in items:
        if suite := slow_suite_of(item):
            item.add_marker(pytest.mark.slow(suite=suite))
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group_of(item)))
    yield
    items.sort(key=_position)
