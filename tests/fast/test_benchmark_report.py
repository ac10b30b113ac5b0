from dataclasses import replace

import pytest

from app.errors import UsageError
from app.lab.stream import Sample
from benchmarks.adaptive import report as adaptive
from benchmarks.adaptive.contest import PHASES, TABLE, Estimate, Result, decode_time
from benchmarks.measure import STREAMS, WORKLOADS, Row
from benchmarks.report import COMPARISONS, report
from benchmarks.sides import GATEWAY_DRAFTING, PEER, PEER_DRAFTING

ROW = Row("", "", 0, 1, 100, 10, None, None, 1000, 1)


def rows(side, number, speeds):
    return [
        replace(ROW, side=str(side), load=load, round=number, tokens_per_second=speed)
        for load, speed in zip(WORKLOADS, speeds, strict=False)
    ]


def test_a_ratio_is_the_geometric_mean_within_each_whole_round():
    measured = rows(PEER, 0, [1, 1, 1]) + rows(GATEWAY_DRAFTING, 0, [1, 2, 4])
    measured += rows(PEER, 1, [10, 10, 10]) + rows(GATEWAY_DRAFTING, 1, [10, 10, 10])
    measured += rows(PEER, 2, [1, 1, 1]) + rows(GATEWAY_DRAFTING, 2, [99])
    assert COMPARISONS[0].by_round(measured) == pytest.approx([2, 1])
    assert "| 1.50 (1.00 to 2.00) | at least 1.6: missed |" in report(measured)


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [(104, "+4 (+4 to +4) | at most +5: met"), (106, "+6 (+6 to +6) | at most +5: missed")],
)
def test_added_time_is_a_difference(ours, verdict):
    peer = replace(ROW, side=str(PEER_DRAFTING), load=STREAMS)
    assert verdict in report([peer, replace(peer, side=str(GATEWAY_DRAFTING), first_token_ms=ours)])


def meeting(rival, speeds):
    """`auto` has a speed of 1. A load that is left out was not run."""
    return [Result(rival, n, text, speeds[n], 1, []) for n, text in PHASES if n in speeds]


MEETINGS = [
    *meeting("no drafter", {1: 0.5, 16: 1, 64: 1.25}),
    *meeting("K=2", {1: 0.8, 16: 1.02, 64: 0.5}),
    *meeting("K=6", {1: 1}),
]


def test_auto_is_held_to_the_best_rival_at_each_load_but_not_to_the_table():
    text, met = adaptive.report(MEETINGS + meeting(TABLE, {1: 2, 64: 2}), [])
    assert "| 1 at once | 2.00 |  | 1.25 |  | 1.00 | 0.50 | 0.97: met |" in text
    assert "| 64 at once | 0.80 |  | 2.00 |  |  | 0.50 | 0.97: missed |" in text
    assert "| the day | 1.26 |  | 1.58 |  |  | 0.50 | 1.05: met |" in text
    assert "| K=6 | 1.0 / 1.0 |  | 1.0 / 1.0 |  |  |  |" in text
    assert not met


def test_the_table_with_hindsight_has_the_best_k_of_each_load():
    assert adaptive.hindsight(MEETINGS) == [(1, 4, 6), (5, 32, 2), (33, 128, 0)]
    with pytest.raises(UsageError, match="at 16 at once"):
        adaptive.hindsight(meeting("K=6", {1: 1}))


@pytest.mark.parametrize(("estimated", "met"), [(2.1, True), (2.3, False), (0, False)])
def test_an_estimate_must_be_known_and_within_a_tenth(estimated, met):
    assert adaptive.report([], [Estimate(1, estimated, 2)])[1] == met


def test_a_request_that_waited_through_the_prefill_of_others_is_not_timed():
    early = [Sample(11, first_token_seconds=2, decode_seconds=9)] * 3
    assert decode_time([*early, Sample(11, 9, 2), Sample(11, 9.01, 4)]) == pytest.approx(0.3)
