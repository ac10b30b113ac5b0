"""The parts of `train` that need neither torch nor an engine."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.errors import MisfitError, UsageError
from app.training.resources import allot
from app.training.trainer.examples import Example
from app.training.trainer.job import Estimate
from app.training.trainer.schedule import Schedule
from app.utils.hardware import GIB


def test_acceptance_is_counted_only_where_an_engine_would_begin_a_step():
    # The answer is 1 to 8. Steps begin at 1 (two accepted), 4 (none), 5 (one) and 7 (the last).
    example, wrong = Example(np.arange(9), prompt_length=1), [-1, -1]
    drafts = np.array([wrong, [2, 3], [3, 4], [4, 5], [-1, 6], [6, -1], [7, 8], [8, 9], wrong])
    assert example.count_accepted(drafts).tolist() == [4, 3, 1]


@given(st.integers(1, 50), st.integers(0, 9))
def test_each_epoch_has_every_batch_once_and_the_longest_comes_first(batches, seed):
    schedule = Schedule(batches, max_epochs=3, peak_rate=1, seed=seed)
    order = [schedule.batch(count) for count in range(2 * batches)]
    assert sorted(order[:batches]) == sorted(order[batches:]) == list(range(batches))
    assert order[0] == batches - 1


def test_the_schedule_ends_with_the_time_or_the_epochs_and_stretches_to_a_new_budget():
    schedule = Schedule(100, max_epochs=2, peak_rate=1, seed=0)
    assert schedule.advance(0, batches=1, seconds=1, seconds_left=9) == pytest.approx(0.1)
    assert schedule.advance(0.5, batches=1, seconds=1, seconds_left=99) == pytest.approx(0.505)
    assert schedule.advance(0.5, batches=1, seconds=1, seconds_left=-3) == 1
    assert schedule.advance(0, batches=200, seconds=1, seconds_left=1e9) == 1
    assert [schedule.learning_rate(*at) for at in ((0, 0), (99, 0.25), (99, 1))] == [0.05, 0.75, 0]


def estimate(**changes):
    sizes = {"free_bytes": 80, "target_bytes": 16, "training_bytes": 20, "hidden_state_bytes": 0}
    fields = {"device": "MI300X", "gpus": 4, "trained_parameters": 1, "state_bytes": 1}
    return Estimate(**fields | {name: size * GIB for name, size in sizes.items()} | changes)


def test_each_gpu_gets_a_process_unless_the_target_needs_them_all(tmp_path):
    each = allot(estimate(), tmp_path, None, 0, skip_check=False)
    assert (each.processes, each.spread) == (4, False)
    large = allot(estimate(target_bytes=140 * GIB), tmp_path, None, 0, skip_check=False)
    assert (large.processes, large.spread) == (1, True)
    with pytest.raises(UsageError, match="there are 4"):
        allot(estimate(), tmp_path, 5, 0, skip_check=False)


@pytest.mark.parametrize(
    ("changes", "processes", "said"),
    [
        ({"target_bytes": 600 * GIB}, None, "170.0 GiB of memory"),
        ({"gpus": 0}, 3, "108.0 GiB of memory"),
        ({"state_bytes": 1 << 60}, None, "of disk"),
    ],
)
def test_a_job_that_cannot_fit_is_refused_unless_the_check_is_skipped(
    tmp_path, changes, processes, said
):
    with pytest.raises(MisfitError, match=said):
        allot(estimate(**changes), tmp_path, processes, 0, skip_check=False)
    assert allot(estimate(**changes), tmp_path, processes, 0, skip_check=True).processes


def test_the_cache_keeps_to_its_limit_and_to_half_of_the_disk(tmp_path, monkeypatch):
    usage = type("Usage", (), {"free": 101})
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    many = estimate(hidden_state_bytes=1 << 60)
    caches = [allot(many, tmp_path, None, cap, skip_check=False).cache_bytes for cap in (7, 999)]
    assert caches == [7, 50]
