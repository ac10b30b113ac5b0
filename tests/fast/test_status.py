"""`draftgate status`, on what the gateway's own metrics export."""

import json

import pytest
from fastapi import FastAPI, Response
from prometheus_client import generate_latest

from app.measure.status import Snapshot, assess
from app.metrics import Counts, Metrics


def exported(
    steps=1000, drafts=1000, accepted=1500, speedup=None, method="eagle3", auto=True, model="m"
):
    baseline = "unmeasured" if speedup is None else "k0_drafter_running"
    metrics = Metrics(model, method, 3, 60, baseline=baseline)
    metrics.requests.ready.set(1)
    first = min(accepted, drafts) // 2
    counts = Counts(
        decode_steps=steps,
        decode_tokens=steps + accepted,
        drafts=drafts,
        verified_tokens=3 * drafts,
        accepted_tokens=accepted,
        verified_by_position=[drafts] * 3,
        accepted_by_position=[first, 0, 0],
        seconds=10 if speedup else 0,
        baseline_seconds=10 * (speedup or 0),
    )
    metrics.speculation.record(counts)
    text = generate_latest(metrics.registry).decode()
    gauge = next(
        line for line in text.splitlines() if line.startswith("draftgate_speculation_auto")
    )
    return text.replace(gauge, f"{gauge.rpartition(' ')[0]} {int(auto)}")


@pytest.fixture
def status(serve, draftgate):
    def status(texts, *flags, code=200):
        app, texts = FastAPI(), iter(texts)
        app.get("/metrics")(lambda: Response(next(texts), code))
        return draftgate("status", f"--url={serve(app)}", *flags)

    return status


@pytest.mark.parametrize(
    ("facts", "verdict", "summary", "advice"),
    [
        ({"speedup": 1.8}, "gains", "1.80x as fast", "No change is needed."),
        ({"speedup": 1.01}, "level", "the true figure is lower", "gains nothing at this load"),
        ({"speedup": 0.7, "auto": False}, "loses", "0.70x", "--spec-tokens auto"),
        ({"speedup": 0.7, "accepted": 20}, "loses", "1.02 tokens", "nearly always wrong"),
        ({"accepted": 20, "method": "ngram", "auto": False}, "unmeasured", "K=0", "is unlikely"),
        ({"auto": False}, "unmeasured", "2.50 tokens", "Use `--spec-tokens auto`"),
        ({"speedup": 1, "drafts": 20, "accepted": 60}, "idle", "2% of steps", "gains nothing"),
        ({"speedup": 1.8, "steps": 50}, "too little data", "50 decode steps", "Send it traffic"),
        ({"steps": 0, "drafts": 0, "accepted": 0}, "too little data", "0 decode", "Send it"),
        ({"method": "none", "drafts": 0, "accepted": 0}, "no drafter", "none", "draftgate tune"),
    ],
)
def test_the_verdict_and_the_advice_follow_the_counters(status, facts, verdict, summary, advice):
    outcome = status([exported(**facts)], "--json")
    answer = json.loads(outcome.out)
    assert (outcome.code, answer["version"], answer["verdict"]) == (0, 1, verdict)
    assert summary in answer["summary"]
    assert advice in answer["advice"]
    assert answer["speedup"] == (None if verdict == "too little data" else facts.get("speedup"))


def test_each_source_has_its_share_of_the_accepted_tokens():
    snapshot = Snapshot.parse(exported(speedup=2))
    snapshot.counters["source_accepted_tokens/lookup"] = 4500
    lines = assess(snapshot).lines()
    assert lines[0] == "Running:  m with eagle3, K=3 (auto)"
    assert lines[2] == "Accepted: from the lookup 75%, the drafter 25%"


def test_a_models_name_stays_text(status):
    assert "\x1b" not in status([exported(model="a\x1b[2Jb")]).out


def test_watching_covers_only_recent_traffic_and_outlasts_a_restart(status, monkeypatch):
    naps = iter(range(3))

    def sleep(_):
        if next(naps, None) is None:
            raise KeyboardInterrupt

    monkeypatch.setattr("app.cli.status.time", type("Clock", (), {"sleep": staticmethod(sleep)}))
    texts = [exported(speedup=2), exported(speedup=2), "<html>", exported(300, speedup=0.5)]
    answers = map(json.loads, status(texts, "--watch", "--json").out.splitlines())
    verdicts = [answer.get("verdict", "error") for answer in answers]
    assert verdicts == ["gains", "too little data", "error", "loses"]


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("vllm:num_requests_running 0\n", 200, "none of Draftgate's metrics"),
        ("<html>\n", 200, "none of Draftgate's metrics"),
        ("", 404, "HTTP 404"),
        ("", 401, "--api-key"),
    ],
)
def test_another_server_is_one_sentence(status, text, code, words):
    outcome = status([text], code=code)
    assert (outcome.code, outcome.out) == (1, "")
    assert words in outcome.err
