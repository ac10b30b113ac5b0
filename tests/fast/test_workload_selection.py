"""A sample is in proportion to a recording's keys and kinds, and can be taken from some only."""

import json
import time
from argparse import ArgumentTypeError
from collections import Counter

import pytest

from app.cli.numbers import moment
from app.errors import UsageError
from app.workloads import sample_workload
from app.workloads.selection import Selection

BODIES = {
    "greedy": {"temperature": 0},
    "sampled": {},
    "schema": {"response_format": {"type": "json_object"}},
    "tools": {"tools": [{"type": "function", "function": {"name": "f"}}], "temperature": 0},
    "prediction": {"prediction": {"type": "content", "content": "x"}},
}
SIZES = {("chat", "sampled"): 700, ("chat", "greedy"): 200, ("edits", "prediction"): 96}
SIZES |= {("extract", "schema"): 3, ("extract", "tools"): 1}


@pytest.fixture
def traffic(tmp_path):
    groups = (group for group, count in SIZES.items() for _ in range(count))
    with (tmp_path / "requests-1.jsonl").open("w") as file:
        for number, (name, kind) in enumerate(groups):
            body = {"messages": [{"role": "user", "content": str(number)}], **BODIES[kind]}
            line = {"version": 1, "route": "/v1/chat/completions", "prompts": [], "body": body}
            print(json.dumps(line | {"key_name": name, "arrived_at": 1e9 + number}), file=file)
    return str(tmp_path)


@pytest.mark.parametrize("seed", range(5))
def test_every_group_is_there_and_each_start_is_in_proportion(traffic, seed):
    workload = sample_workload(traffic, 300, seed=seed, covering=64)
    assert workload.groups == SIZES
    for count, expected in ((10, [7, 2, 1, 0, 0]), (64, [44, 12, 6, 1, 1])):
        drawn = Counter(prompt.group for prompt in workload.prompts[:count])
        assert [drawn[group] for group in SIZES] == expected


@pytest.mark.parametrize("contiguous", [False, True])
def test_keys_and_a_time_select(traffic, contiguous):
    selection = Selection(["edits", "extract"], 1e9 + 990)
    workload = sample_workload(traffic, 50, contiguous=contiguous, selection=selection)
    assert sorted(int(prompt.text) for prompt in workload.prompts) == list(range(990, 1000))
    assert "10 of 10 requests" in workload.describe()
    assert "from those of edits, extract since 2001-09-0" in workload.describe()


@pytest.mark.parametrize(
    ("selection", "words"),
    [
        (Selection(["chat", "Edits"]), "no request of the key 'Edits'. Did you mean 'edits'"),
        (Selection(["zzz"]), "It has chat, edits, extract"),
        (Selection(since=2e9), "Its last is from 2001-09-0"),
    ],
)
def test_a_selection_of_nothing_says_what_there_is(traffic, selection, words):
    with pytest.raises(UsageError, match=words):
        sample_workload(traffic, 8, selection=selection)


def test_a_workload_with_no_keys_or_times_says_so():
    for selection, words in (
        (Selection(["a"]), "drop --key-name"),
        (Selection(since=1), "drop --since"),
    ):
        with pytest.raises(UsageError, match=words):
            sample_workload("chat", 8, selection=selection)


def test_a_time_is_a_time_ago_or_an_iso_date():
    for text, ago in (("90m", 5400), ("6H", 21600), ("1.5 d", 129600)):
        assert time.time() - moment(text).seconds == pytest.approx(ago, abs=60)
    assert (
        moment("2001-09-09t01:46:40z").seconds == moment("2001-09-09 03:46:40+02:00").seconds == 1e9
    )
    for text in ("01/02/2027", "yesterday", "", "6", "0001-01-01"):
        with pytest.raises(ArgumentTypeError, match="such as 2027-01-31"):
            moment(text)
