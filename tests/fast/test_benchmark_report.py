import math
import re
from dataclasses import replace

import pytest

from app.measure.client.stream import Sample
from benchmarks.adaptive import estimate as adaptive
from benchmarks.adaptive.estimate import Estimate, decode_time
from benchmarks.paired import ratios as paired
from benchmarks.paired.run import PairedSpeeds
from benchmarks.serving.measure import STREAMS, WORKLOADS, Row
from benchmarks.serving.report import COMPARISONS, SPEED, by_round, report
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
    # The first row of the first table has the median and the range.
    assert re.findall(r"\d\.\d\d", report(measured).splitlines()[2]) == ["1.50", "1.00", "2.00"]


def test_a_load_counts_by_the_median_of_its_runs():
    measured = [row for speed in (1, 2, 99) for row in rows(PEER, 0, [speed, 2, 16])]
    assert by_round(measured, PEER, WORKLOADS, SPEED) == pytest.approx([4])


@pytest.mark.parametrize(
    ("speeds", "missed"), [([1, 1.7, 1.7], False), ([9, 1.5, 1.5], True), ([], False)]
)
def test_a_floor_applies_to_the_median_round(speeds, missed):
    measured = []
    for number, speed in enumerate(speeds):
        measured += rows(PEER, number, [1] * 3) + rows(GATEWAY_DRAFTING, number, [speed] * 3)
    assert (COMPARISONS[0].at_least, COMPARISONS[0].missed(measured)) == (1.6, missed)


@pytest.mark.parametrize(("added", "missed"), [(-3, False), (4, False), (6, True)])
def test_added_time_is_a_difference_with_a_ceiling(added, missed):
    peer = replace(ROW, side=str(PEER_DRAFTING), load=STREAMS)
    measured = [peer, replace(peer, side=str(GATEWAY_DRAFTING), first_token_ms=100 + added)]
    (comparison,) = (one for one in COMPARISONS if one.field == "first_token_ms")
    assert comparison.by_round(measured) == pytest.approx([added])
    assert comparison.missed(measured) == missed
    assert ("missed" in report(measured)) == missed


def pairs(rival, work, *ratios):
    return [
        PairedSpeeds(rival, work, 10 * (n + 1), 10 * (n + 1) * one) for n, one in enumerate(ratios)
    ]


def test_a_paired_ratio_has_students_interval_whatever_the_speeds_of_its_turns():
    # The logarithms are 0, 0.693 and 1.386, and t is 4.303 with two degrees of freedom.
    assert paired.ratio(pairs("a", "chat", 1, 2, 4)) == pytest.approx((2, 0.3575, 11.19), 1e-3)


def test_a_single_turn_has_no_interval():
    ratio = paired.ratio(pairs("a", "chat", 2))
    assert (ratio.value, math.isnan(ratio.low), str(ratio)) == (pytest.approx(2), True, "2.00")


def test_the_mix_weighs_edits_and_chat_alike_and_the_best_baseline_is_marked():
    measured = pairs("a", "edits", 4, 4, 4, 4) + pairs("a", "chat", 1, 1)
    measured += pairs("b", "edits", 1, 1)
    found = paired.ratios(measured)
    assert found[paired.MIX] == {"a": pytest.approx((2, 2, 2))}  # "b" has no chat to mix.
    assert found["edits"] == {"a": pytest.approx((4, 4, 4)), "b": pytest.approx((1, 1, 1))}
    assert re.findall(r"\| (\w) \| \*\*([\d.]+)", paired.report(measured)) == [("b", "1.00")]
    assert paired.report(measured).count("**") == 2


@pytest.mark.parametrize(("estimated", "met"), [(2.1, True), (2.3, False), (0, False)])
def test_an_estimate_must_be_known_and_within_a_tenth(estimated, met):
    assert adaptive.report([Estimate(1, estimated, 2)])[1] == met


def test_a_request_that_waited_through_the_prefill_of_others_is_not_timed():
    early = [Sample(11, first_token_seconds=2, decode_seconds=9)] * 3
    assert decode_time([*early, Sample(11, 9, 2), Sample(11, 9.01, 4)]) == pytest.approx(0.3)
