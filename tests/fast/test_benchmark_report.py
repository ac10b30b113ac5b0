from dataclasses import replace

import pytest

from app.lab.client.stream import Sample
from benchmarks.adaptive import estimate as adaptive
from benchmarks.adaptive.estimate import Estimate, decode_time
from benchmarks.paired import ratios as paired
from benchmarks.paired.run import Pair
from benchmarks.serving.measure import STREAMS, WORKLOADS, Row
from benchmarks.serving.report import COMPARISONS, report
from testkit.servers import GATEWAY_DRAFTING, PEER, PEER_DRAFTING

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


def pairs(rival, work, *ratios):
    return [Pair(rival, work, 10 * (n + 1), 10 * (n + 1) * one) for n, one in enumerate(ratios)]


def test_a_paired_ratio_has_students_interval_whatever_the_speeds_of_its_turns():
    # The logarithms are 0, 0.693 and 1.386, and t is 4.303 with two degrees of freedom.
    assert paired.ratio(pairs("a", "chat", 1, 2, 4)) == pytest.approx((2, 0.3575, 11.19), 1e-3)
    assert str(paired.ratio(pairs("a", "chat", 2))) == "2.00"


def test_the_mix_weighs_edits_and_chat_alike_and_the_best_rival_is_marked():
    measured = pairs("a", "edits", 4, 4, 4, 4) + pairs("a", "chat", 1, 1)
    measured += pairs("b", "edits", 1, 1)
    assert paired.report(measured).splitlines()[2:] == [
        "| a | 4.00 (4.00 to 4.00) | 1.00 (1.00 to 1.00) | 2.00 (2.00 to 2.00) |",
        "| b | **1.00 (1.00 to 1.00)** |  |  |",
    ]


@pytest.mark.parametrize(("estimated", "met"), [(2.1, True), (2.3, False), (0, False)])
def test_an_estimate_must_be_known_and_within_a_tenth(estimated, met):
    assert adaptive.report([Estimate(1, estimated, 2)])[1] == met


def test_a_request_that_waited_through_the_prefill_of_others_is_not_timed():
    early = [Sample(11, first_token_seconds=2, decode_seconds=9)] * 3
    assert decode_time([*early, Sample(11, 9, 2), Sample(11, 9.01, 4)]) == pytest.approx(0.3)
