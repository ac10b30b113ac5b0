from dataclasses import replace

import pytest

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
