"""`draftgate status`, on what the gateway's own metrics export."""

import json
from types import SimpleNamespace

import pytest
from fastapi import FastAPI, Response
from prometheus_client import generate_latest

from app.measure.smoke import _drafts
from app.measure.status import Snapshot, assess
from app.metrics import Counts, Metrics


def exported(
    steps=1000,
    drafts=1000,
    accepted=1500,
    speedup=None,
    method="eagle3",
    auto=True,
    model="m",
    cache_share=None,
):
    baseline = "unmeasured" if speedup is None else "k0_drafter_running"
    metrics = Metrics(model, method, 3, 60, baseline=baseline)
    metrics.requests.ready.set(1)
    metrics.export_cache_share(cache_share)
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


STATES = ("off", "starting", "following", "waiting", "training", "paused", "failed")


def learning(state, swaps=None, lengths=None, share="NaN", **facts):
    """The gateway's metrics, with these values in the series of swaps and of learning."""
    lengths = dict.fromkeys(("first", "1d", "1h", "10m", "now"), "NaN") | (lengths or {})
    families = {
        "drafter_info": {'{checkpoint="0123456789ab"}': 1, '{checkpoint="ffffffffffff"}': 0},
        "drafter_swaps_total": {f'{{outcome="{k}"}}': n for k, n in (swaps or {}).items()},
        "learning_state": {f'{{state="{one}"}}': int(one == state) for one in STATES},
        "learning_acceptance_length": {f'{{at="{at}"}}': n for at, n in lengths.items()},
        "learning_share": {"": share},
    }
    lines = without_learning(exported(**facts)).splitlines()
    for name, series in families.items():
        lines.append(f"# TYPE draftgate_{name} {'counter' if 'total' in name else 'gauge'}")
        lines += [f"draftgate_{name}{labels} {value}" for labels, value in series.items()]
    return "\n".join([*lines, ""])


def without_learning(text):
    new = ("draftgate_learning_", "draftgate_drafter_")
    return "".join(line for line in text.splitlines(True) if not any(n in line for n in new))


def test_a_learning_gateway_shows_its_progress(status):
    lengths = {"first": 1.02, "10m": 1.5, "now": 1.61}
    text = learning("training", {"promoted": 3, "rolled_back": 1}, lengths, 0.094, speedup=1.5)
    lines = status([text]).out.splitlines()
    assert lines[0].endswith("K=3 (auto), checkpoint 0123456789ab")
    assert lines[-4:-1] == [
        "Learning: training. The trainer has taken 9.4% of the time.",
        "Learnt:   acceptance length at first 1.02, 10 minutes ago 1.50, now 1.61",
        "Swaps:    3 promoted, 1 rolled back",
    ]
    answer = json.loads(status([text], "--json").out)
    assert answer["swaps"] == {"promoted": 3, "rejected": 0, "rolled_back": 1, "manual": 0}
    assert answer["learning"]["acceptance_length"] == lengths | {"1d": None, "1h": None}


def test_a_gateway_that_does_not_learn_shows_nothing_of_it(status):
    old, new = without_learning(exported(speedup=1)), learning("off", speedup=1)
    answers = [json.loads(status([text], "--json").out) for text in (old, new)]
    assert [one["learning"] for one in answers] == [None, None]
    assert [one["checkpoint"] for one in answers] == [None, "0123456789ab"]
    assert ["--learn DIR" in one["advice"] for one in answers] == [False, True]
    assert "--learn" not in status([learning("off", speedup=1, method="ngram")]).out
    assert "Swaps" not in status([new]).out


WRONG = {"speedup": 0.9, "accepted": 20}


@pytest.mark.parametrize(
    ("state", "swaps", "facts", "advice"),
    [
        ("failed", {}, {"speedup": 1.8}, "The trainer failed"),
        ("failed", {}, {"steps": 5}, "The trainer failed"),
        ("training", {"rejected": 2}, WRONG, "promoted yet. It is still learning"),
        ("training", {"promoted": 1, "rolled_back": 1}, WRONG, "still learning"),
        ("waiting", {}, WRONG | {"auto": False}, "later. Use `--spec-tokens auto`"),
        ("training", {"promoted": 1}, WRONG, "nearly always wrong"),
        ("training", {"manual": 1}, WRONG, "nearly always wrong"),
        ("off", {}, WRONG, "nearly always wrong"),
        ("training", {}, {"speedup": 1, "drafts": 20, "accepted": 60}, "still learning"),
        ("following", {}, {"speedup": 1}, "Another replica"),
        ("paused", {"promoted": 4}, {"speedup": 1}, "stopped gaining"),
    ],
)
def test_the_advice_allows_for_learning(state, swaps, facts, advice):
    assert advice in assess(Snapshot.parse(learning(state, swaps, **facts))).advice


def test_a_promotion_before_the_watched_minute_still_counts():
    earlier = learning("training", {"promoted": 1}, steps=0, drafts=0, accepted=0)
    now = learning("training", {"promoted": 1}, **WRONG)
    watched = assess(Snapshot.parse(now), Snapshot.parse(earlier))
    assert (watched.swaps["promoted"], "always wrong" in watched.advice) == (1, True)


@pytest.mark.parametrize(("swaps", "level"), [({}, "note"), ({"promoted": 1}, "failed")])
def test_smoke_excuses_only_a_head_that_awaits_its_first_promotion(swaps, level):
    run = SimpleNamespace(counters=SimpleNamespace(accepted=0, verified=64))
    assert _drafts(run, learning("training", swaps)).level == level


def test_it_says_what_share_of_the_cache_the_drafter_takes(status):
    assert "the drafter takes about 12% of it" in status([exported(cache_share=0.122)]).out
    assert json.loads(status([exported()], "--json").out)["cache_share"] is None
