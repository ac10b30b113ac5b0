"""A date is read in any usual spelling, and an ambiguous one is never guessed."""

from datetime import UTC, datetime

import pytest

from app.errors import UsageError
from app.workloads import read_workload, sample_workload
from tests.fast.test_workload_shapes import lines


def at(month, day, *clock):
    return datetime(2026, month, day, *clock, tzinfo=UTC).timestamp()


@pytest.fixture
def log(write):
    return lambda *times: write(lines(*({"prompt": "a", "time": one} for one in times)), "w")


@pytest.mark.parametrize(
    "spelling",
    [
        "2026-03-02T15:04:05Z",
        "2026-03-02 15:04:05,000",
        "2026-03-02 15:04:05 UTC",
        "2026-03-02 16:04:05.000000000 +0100 CET m=+0.01",
        "2026/03/02 15:04:05",
        "2026.3.2 15:04:05",
        "2026年3月2日 15:04:05",
        "20260302150405",
        "Mon, 02 Mar 2026 15:04:05 GMT",
        "Mon Mar  2 10:04:05 EST 2026",
        "Mon Mar 02 2026 16:04:05 GMT+0100 (Central European Standard Time)",
        "[02/Mar/2026:08:04:05 -0700]",
        "Mar 2, 2026 @ 15:04:05.000",
        "March 2nd, 2026 at 3:04:05\u202fPM",
        "2 March 2026 15:04:05",
        "02-Mar-26 15:04:05",
        "1,772,463,845",
        1772463845000,
        {"$date": "2026-03-02T15:04:05Z"},
        {"seconds": 1772463845, "nanos": 0},
    ],
)
def test_one_moment_in_every_spelling(log, caplog, spelling):
    (prompt,) = read_workload(log(spelling))
    assert (prompt.arrived_at, caplog.text) == (at(3, 2, 15, 4, 5), "")


@pytest.mark.parametrize(
    ("spellings", "times"),
    [
        (["03/03/2026 9:00"], [at(3, 3, 9)]),
        (["02/03/2026 9:00", "13/03/2026 9:00"], [at(3, 2, 9), at(3, 13, 9)]),
        (["2/3/26 9:00 PM", "2/13/26 9:00 AM"], [at(2, 3, 21), at(2, 13, 9)]),
        (["31.01.2026 09:00", "01.02.2026 09:00"], [at(1, 31, 9), at(2, 1, 9)]),
    ],
)
def test_the_files_other_dates_settle_the_order_of_day_and_month(log, spellings, times):
    assert [prompt.arrived_at for prompt in read_workload(log(*spellings))] == times


def test_a_day_and_a_time_in_two_columns_are_one_moment(write):
    (prompt,) = read_workload(write("Date;Time;Prompt\n13.03.2026;09:30:00;a\n", "w.csv"))
    assert prompt.arrived_at == at(3, 13, 9, 30)


@pytest.mark.parametrize(
    ("spellings", "cause"),
    [
        (["02/03/2026 09:00", "2026-03-13T09:00"], "its day from its month"),
        (["02/03/2026", "04/03/2026", "13/03/2026", "03/13/2026"], "its day from its month"),
        (["26-03-13 09:00"], "its day from its month"),
        (["Mar 2 09:00:00"], "not a whole date"),
        (["09:00:00"], "not a whole date"),
        (["2 Mar 2026 09:00 IST"], "IST does not name one time zone"),
        (["46037,42"], "count of days"),
        (["soon"], "no date"),
    ],
)
def test_a_time_that_is_not_certain_gets_its_line_value_and_cause(log, caplog, spellings, cause):
    path = log(*spellings)
    said = f"line 1: \"time\" is '{spellings[0]}'"
    assert read_workload(path)[0].arrived_at is None
    assert said in caplog.text
    with pytest.raises(UsageError, match=f"{said}.*{cause}.*ISO 8601"):
        sample_workload(path, 2, contiguous=True)
