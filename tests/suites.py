"""Which tests are slow. `make test` leaves them out, and `make test-slow` runs them.

A test that this table does not name is in `make test`. An entry takes one of three forms:

    engine/test_tune                 every test of that module
    engine/test_tune::test_name      one test function, with all its parameters
    engine/test_options[ngram]       the module's tests that have a parameter with that value

`make test-slow SUITE=training` runs one suite, and pytest by itself runs whatever it is given.
"""

from typing import NamedTuple


class Suite(NamedTuple):
    # After a change in one of these folders, run the suite.
    sources: tuple
    tests: tuple
    # Those among `tests` that stay in `make test`.
    but: tuple = ()


SLOW = {
    # Each trained method on tiny models. The case that stays is the one that a GPU runs.
    "methods": Suite(
        sources=("app/speculation", "app/cpu", "app/patching", "app/swap", "drafters"),
        tests=(
            "engine/test_methods",
            "engine/test_newest_release",
            "engine/test_draft_vocabulary[draft-model]",
        ),
        but=("engine/test_methods[eagle3 in the image]",),
    ),
    # The V1 runner with further drafters. `make test` has ngram at a fixed K, a draft model on
    # `auto`, and the lookup beside each drafter.
    "drafters": Suite(
        sources=("app/speculation", "app/cpu", "app/engine"),
        tests=(
            "engine/test_gauges[draft_model]",
            "engine/test_options[draft_model]",
            "engine/test_output_is_unchanged[draft_model]",
            "engine/test_several_tokens[draft_model]",
            "engine/test_steering[ngram]",
            "engine/test_steering[suffix]",
            "engine/test_steering::test_a_draft_model_follows_k_on_the_v2_runner",
            "engine/test_cpu_runner",
        ),
    ),
    # vLLM's configuration for a GPU, and the kernels compiled for one. No engine starts.
    "gpu": Suite(
        sources=("app/speculation", "app/engine", "drafters"),
        tests=(
            "engine/test_gpu_config",
            "engine/test_lookup_kernel::test_the_kernels_compile",
            "engine/test_suffix_scopes",
        ),
    ),
    "parsers": Suite(
        sources=("app/engine", "app/server"),
        tests=("engine/test_token_by_token",),
    ),
    "lifecycle": Suite(
        sources=("app/cli", "app/config", "app/engine", "app/server", "scripts", "requirements"),
        tests=(
            "engine/test_start_and_stop",
            "engine/test_fallback",
            "engine/test_drop_in",
            "engine/test_floors::test_what_needs_no_vllm_works_at_the_floors",
        ),
        but=(
            "engine/test_start_and_stop::test_the_wheel_serves_at_the_floors_and_sigterm_drains",
            "engine/test_start_and_stop::test_over_tls_every_waiting_client_hears_of_a_dead_engine",
            "engine/test_start_and_stop::test_sigkill_leaves_nothing",
        ),
    ),
    "measure": Suite(
        sources=("app/measure", "app/workloads"),
        tests=("engine/test_tune", "engine/test_gpu_test"),
    ),
    "training": Suite(
        sources=("app/training", "app/recording"),
        tests=("engine/test_train",),
    ),
    # A new head's whole story stays in `make test`.
    "learning": Suite(
        sources=("app/learning", "app/swap", "app/training"),
        tests=(
            "engine/test_learning::test_each_method_learns_and_changes_no_answer",
            "engine/test_learning::test_it_outlives_a_full_disk_and_undoes_a_bad_promotion",
        ),
    ),
    # These need Prometheus and nginx, so `make test-deploy` runs them, not `make test-slow`.
    "deploy": Suite(
        sources=("deploy", "app/keys", "app/metrics", "app/server"),
        tests=("deploy/test_monitoring", "deploy/test_router"),
    ),
}


def module_of(item):
    return f"{item.path.parent.name}/{item.path.stem}"


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def entries_for(item):
    """Every entry that would name this test."""
    module = module_of(item)
    values = [value for value in parameters_of(item).values() if isinstance(value, str)]
    return {module, f"{module}::{item.originalname}", *(f"{module}[{value}]" for value in values)}


def slow_suite_of(item):
    entries = entries_for(item)
    for name, suite in SLOW.items():
        if entries.intersection(suite.tests) and entries.isdisjoint(suite.but):
            return name
    return None
