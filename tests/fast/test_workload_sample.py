import itertools
import json
import random
import tracemalloc
from collections import Counter

import pytest

from app.errors import UsageError
from app.workloads import sample_workload
from tests.support import ROOT


@pytest.fixture
def log(write):
    return lambda records: write("\n".join(map(json.dumps, records)), "w.jsonl")


def numbers(workload):
    return [int(prompt.text) for prompt in workload.prompts]


def test_a_sample_is_seeded_and_says_how_many_of_how_many(log):
    path = log(map(str, range(2000)))
    drawn = sample_workload(path, 64)
    assert drawn.describe() == "64 of 2,000 requests, drawn with seed 0"
    assert numbers(sample_workload(path, 8)) == numbers(drawn)[:8]
    assert numbers(sample_workload(path, 8, seed=1)) != numbers(drawn)[:8]
    assert numbers(sample_workload(path, 3, in_order=True)) == [0, 1, 2]
    assert sorted(numbers(sample_workload(path, 9999))) == list(range(2000))


def test_a_samples_start_is_fair(log):
    path = log(map(str, range(5)))
    starts = Counter(numbers(sample_workload(path, 3, seed=seed))[0] for seed in range(500))
    assert all(70 < starts[number] < 130 for number in range(5))


def test_a_small_sample_has_consecutive_turns_of_several_conversations(log):
    def conversation(name):
        turns = itertools.product(range(20), ("user", "assistant"))
        return {"messages": [{"role": role, "content": f"{name} {n}"} for n, role in turns]}

    workload = sample_workload(log(map(conversation, range(30))), 16)
    assert workload.total == 600
    assert len({prompt.text.split()[0] for prompt in workload.prompts}) >= 3
    for _, run in itertools.groupby(workload.prompts, lambda prompt: prompt.conversation):
        lengths = [len(prompt.messages) for prompt in run]
        assert lengths == list(range(lengths[0], lengths[0] + 8, 2))


@pytest.mark.parametrize("contiguous", [False, True])
def test_a_turn_that_needs_a_live_answer_comes_after_its_question(log, contiguous):
    path = log({"turns": [str(6 * n + turn) for turn in range(6)], "ts": n} for n in range(9))
    for seed in range(5):
        drawn = numbers(sample_workload(path, 9, seed=seed, contiguous=contiguous))
        assert [number % 6 for number in drawn] == [0, 1, 2, 3, 4, 5, 0, 1, 2]


def test_a_window_has_consecutive_arrivals_from_a_log_in_any_order(log, caplog):
    times = random.Random(0).sample(range(12), 12)
    path = log(["no time", *({"prompt": str(time), "timestamp": time} for time in times)])
    windows = {tuple(numbers(sample_workload(path, 9, seed=n, contiguous=True))) for n in range(30)}
    assert windows == {tuple(range(start, start + 9)) for start in range(4)}
    assert numbers(sample_workload(path, 2, in_order=True, contiguous=True)) == [0, 1]
    assert numbers(sample_workload(path, 99, contiguous=True)) == list(range(12))
    assert "requests with no time are left out: 1" in caplog.text
    with pytest.raises(UsageError, match="no arrival times"):
        sample_workload("chat", 2, contiguous=True)


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("w.jsonl", "", '{"prompt": "%s"}\n', ""),
        ("w.json", '{"data": [', '{"prompt": "%s"},', '"a"]}'),
        ("w.csv", "prompt\n", "%s\n", ""),
        ("w.txt", "", "%s\n", ""),
    ],
)
def test_a_file_is_not_held_in_memory(write, name, start, row, end):
    path = write(start + row % ("x" * 30_000) * 1000 + end, name)
    tracemalloc.start()
    try:
        assert sample_workload(path, 8).total >= 1000
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_a_recording_of_version_1_opens_whole():
    """A real gateway wrote it. One of its nine requests has two prompts."""
    workload = sample_workload(str(ROOT / "tests/fast/stored/recording-1"), 64, in_order=True)
    prompts = workload.prompts
    assert (workload.total, workload.skipped) == (10, 0)
    assert [prompt.raw for prompt in prompts] == [True] * 6 + [False] * 3 + [True]
    assert (prompts[0].arrived_at, prompts[0].answer_tokens) == (1798510678.9694, 9)
    assert prompts[3].extra == {"temperature": 1, "max_tokens": 9, "n": 2}
    assert {prompt.text for prompt in prompts[6:9]} == {"What is the capital of France?"}


def test_a_recording_with_the_names_of_keys_opens_whole():
    """A gateway at 08cc625 wrote it."""
    folder = ROOT / "tests/fast/stored/recording-1-with-keys"
    workload = sample_workload(str(folder), 64, in_order=True)
    assert (workload.total, workload.skipped) == (3, 0)
    raw, chat, streamed = workload.prompts
    assert (raw.raw, raw.answer_tokens, raw.arrived_at) == (True, 9, 1798723177.0002)
    assert (chat.text, chat.answer_tokens) == ("Name three colours.", 5)
    assert [message["content"] for message in streamed.messages] == ["Be brief.", "What is 2 + 2?"]
    assert streamed.extra["temperature"] == 0.7
