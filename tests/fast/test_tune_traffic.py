"""`draftgate tune` on a sample of real traffic, with its own settings and its own pace."""

import json

import pytest

from tests.fast.world import Drafting
from tests.support import ROOT

TOOLS = [{"type": "function", "function": {"name": "private_tool"}}]


@pytest.fixture
def tune(draftgate, world, few_samples, checkpoints, write, tmp_path):
    """200 logged requests, one every two seconds."""
    world.drafters = {"ngram": Drafting(0.8, {1: 0.05, 8: 0.05})}
    records = (
        {
            "messages": [{"role": "user", "content": f"private request {number:03}"}],
            "tools": TOOLS,
            "temperature": 0.7,
            "max_tokens": 10 + number % 3,
            "timestamp": 1_700_000_000 + 2 * number,
        }
        for number in range(200)
    )
    log, out = write("\n".join(map(json.dumps, records)), "log.jsonl"), tmp_path / "out"

    def tune(*flags, workload=log):
        plan = ["--candidate=ngram", "--k=1,6", "--spec-lookup=off", "--repeats=2"]
        files = [f"--workload={workload}", f"--out={out}"]
        outcome = draftgate("tune", checkpoints / "qwen3", *plan, *files, *flags)
        saved = out / "results.json"
        outcome.results = json.loads(saved.read_text()) if saved.exists() else None
        return outcome

    tune.out = out
    return tune


def asked(world):
    return [body["messages"][0]["content"] for body in world.loads[-1]]


def test_a_seeded_sample_keeps_its_settings_survives_a_resume_and_stays_private(tune, world):
    world.interrupt_at = 6
    tune("--concurrency=1")
    sample = asked(world)
    assert "other prompts" in tune("--concurrency=1", "--in-order").err
    outcome = tune("--concurrency=1")
    assert asked(world) == sample
    assert max(sample) > "private request 100"
    for body in world.loads[-1]:
        length = 10 + int(body["messages"][0]["content"][-3:]) % 3
        assert (body["tools"], body["temperature"], body["max_tokens"]) == (TOOLS, 0.7, length)
    assert outcome.results["prompts"]["total"] == 200
    report, saved = ((tune.out / name).read_text() for name in ("report.html", "results.json"))
    for text in (outcome.out, report, saved):
        assert "8 of 200 requests, drawn with seed 0" in text
    texts = [outcome.out, outcome.err, *(path.read_text() for path in tune.out.glob("*.*"))]
    assert not any("private request" in text or "private_tool" in text for text in texts)


def test_flags_override_the_sample_and_the_records(tune, world):
    outcome = tune("--concurrency=1", "--in-order", "--max-tokens=5", "--temperature=0")
    assert asked(world) == [f"private request {number:03}" for number in range(8)]
    assert {(body["max_tokens"], body["temperature"]) for body in world.loads[-1]} == {(5, 0)}
    assert "Overridden: length (8), temperature (8)." in outcome.out


def test_a_recording_is_a_workload(tune):
    outcome = tune("--concurrency=1", workload=ROOT / "tests/fast/stored/recording-1")
    assert (outcome.code, outcome.results["recommendation"]["tokens"]) == (0, 6)


# With no drafter an answer takes 0.56 s, and at K=6 it takes 0.19 s.
@pytest.mark.parametrize(
    ("flags", "patience", "rates"),
    [
        (["--rate=0.5,3,12"], 999, (3, 0.5)),
        (["--arrivals=2,8,24"], 999, (4, 1)),
        (["--arrivals=2,8,24"], 1, (4, 1)),  # A full queue refuses requests.
        (["--arrivals=2,8,24", "--latency-limit=40"], 999, (4, None)),
    ],
)
def test_the_winner_holds_the_highest_rate(tune, world, flags, patience, rates):
    world.patience = patience
    outcome = tune(*flags, "--requests=64")
    chosen, (rate, without) = outcome.results["recommendation"], rates
    assert (chosen["tokens"], chosen["rate"], chosen["concurrency"]) == (6, rate, None)
    assert f"Use ngram at K=6, at up to {rate} requests/s" in outcome.out
    held = f"These hold up to {without} requests/s" if without else "These hold no rate"
    for text in (outcome.out, (tune.out / "report.html").read_text()):
        assert f"{held}: baseline" in text
        assert "falls behind" in text


@pytest.mark.parametrize(
    ("rate", "code", "said"),
    [
        (0.1, 0, "The highest rate was held, so try higher"),
        (99, 1, "No setting holds the lowest rate"),
    ],
)
def test_rates_that_tell_nothing_apart_are_named(tune, rate, code, said):
    outcome = tune(f"--rate={rate}", "--requests=32")
    assert (outcome.code, said in outcome.out) == (code, True)
    assert not outcome.results["recommendation"]["tokens"]


def test_too_few_requests_for_a_rate_are_refused_before_any_start(tune, world):
    outcome = tune("--rate=1", "--requests=8")
    assert (outcome.code, world.starts, "Raise --requests" in outcome.err) == (2, [], True)
