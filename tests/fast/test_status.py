"""`draftgate status`, on what the gateway's own metrics export."""

import json
import os
import shlex
from types import SimpleNamespace

import pytest
from fastapi import FastAPI, Response
from prometheus_client import generate_latest

from app.config import load_deployment
from app.config.export import with_drafter
from app.config.flags import engine_options
from app.measure.smoke import _drafts
from app.measure.status import report
from app.measure.status.snapshot import Snapshot
from app.metrics import Counts, Metrics
from drafters.releases import RELEASES


class Gateway:
    """A gateway's metrics, to which `decode` adds what its engine would report."""

    def __init__(
        self, method="eagle3", model="m", line="m", variables=None, can_be_auto=True, gpus=2
    ):
        self.now, self.metrics = 0, Metrics(model, method, 3, 60, 6, "k0_drafter_running", 15)
        self.speculation = self.metrics.speculation
        self.speculation._clock, self.speculation.drafter_share = lambda: self.now, 0
        self.metrics.requests.ready.set(1)
        self.deployment = load_deployment(shlex.split(line), variables or {})
        self.metrics.export_deployment(self.deployment, False, can_be_auto, gpus)
        sources = {
            name: {"model": 0, "lookup": 0, "prediction": 0} for name in ("drafted", "accepted")
        }
        self.engine = {"errors": 0, "steps": [0] * 7, "first_tokens": [0, 0], "busy_seconds": 0}
        self.engine |= {"seconds": 0, "seconds_at_zero": 0}
        self.engine["lookup"] = sources | {"active": True, "errors": 0, "spared_steps": 0}

    def decode(
        self, steps=1000, drafts=1000, accepted=1500, speedup=None, auto=True, k=3, looked_up=0
    ):
        """It takes a second of the clock. `drafts` and `accepted` are the drafter's own."""
        self.now += 1
        engine, lookup, copies = self.engine, self.engine["lookup"], looked_up // 4
        self.speculation.record(
            Counts(
                steps,
                steps + accepted + looked_up,
                drafts + copies,
                3 * drafts + 2 * looked_up,
                accepted + looked_up,
            )
        )
        for source, counts in (
            ("model", (3 * drafts, accepted)),
            ("lookup", (2 * looked_up, looked_up)),
        ):
            lookup["drafted"][source] += counts[0]
            lookup["accepted"][source] += counts[1]
        engine["first_tokens"][0] += drafts
        engine["first_tokens"][1] += accepted // 2
        engine["busy_seconds"] += 40
        engine["seconds"] += 10 * bool(speedup)
        engine["seconds_at_zero"] += 10 * (speedup or 0)
        self.speculation.record_steering([engine | {"auto": auto, "num_spec_tokens": k}])
        return self

    @property
    def text(self):
        registries = map(generate_latest, (self.metrics.registry, self.metrics.local))
        return b"".join([*registries, self.metrics.keys.export([])]).decode()

    def text_by(self, by):
        return self.text + self.speculation.by_group.export(by).decode()

    def status(self, by=None):
        return assess(Snapshot.parse(self.text_by(by) if by else self.text), by=by)


def assess(now, earlier=None, by=None):
    return report.assess(now, "http://here", earlier, by)


def exported(method="eagle3", model="m", cache_share=None, **traffic):
    gateway = Gateway(method, model).decode(**traffic)
    gateway.metrics.export_cache_share(cache_share)
    return gateway.text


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
        ({"speedup": 1.01}, "level", "as with no speculation", "none is faster at this load"),
        ({"speedup": 1.01, "accepted": 500}, "level", "1.50 tokens", "learns this traffic"),
        ({"speedup": 0.7, "auto": False}, "loses", "0.70x", "on `auto`"),
        ({"speedup": 0.7, "accepted": 20}, "loses", "1.02 tokens", "nearly always wrong"),
        ({"accepted": 20, "method": "ngram", "auto": False}, "unmeasured", "K=0", "is unlikely"),
        ({"auto": False}, "unmeasured", "2.50 tokens", "on `auto`"),
        ({"speedup": 1, "drafts": 40, "accepted": 70, "k": 0}, "idle", "4% of steps", "this load"),
        ({"speedup": 1, "drafts": 20, "accepted": 40, "method": "ngram"}, "idle", "2%", "new head"),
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
    assert answer["command"].startswith("draftgate ")
    assert answer["speedup"] == (None if verdict == "too little data" else facts.get("speedup"))


def test_a_drafter_gets_no_credit_for_what_the_lookup_gains():
    judged = Gateway().decode(drafts=35, accepted=2, looked_up=600, speedup=1.19, k=0).status()
    lines = list(judged.lines())
    assert (judged.verdict, judged.drafter_pays, judged.cause) == ("gains", False, "wrong")
    assert lines[1].startswith("Drafting: gains, from the lookup alone: decoding is about 1.19x")
    assert "2 of its 105 tokens were accepted. It does not pay, because it is nearly" in lines[2]
    assert lines[3] == "Lookup:   adds 0.60 tokens a step."
    assert judged.command == "draftgate serve --model=m --spec-method=ngram"
    both = Gateway().decode(looked_up=500, speedup=2).status()
    assert (both.drafter_pays, both.sources) == (True, {"model": 0.75, "lookup": 0.25})


def test_the_verdict_is_about_the_latest_traffic_even_long_after_it():
    gateway = Gateway()
    for speedup in [3] * 200 + [0.8] * 60:
        gateway.decode(speedup=speedup)
    gateway.now += 600
    judged = gateway.status()
    assert (judged.verdict, judged.speedup, judged.decode_steps) == ("loses", 0.8, 60_000)
    assert "That traffic ended 10 minutes ago." in judged.summary


def test_a_slow_machine_is_judged_over_more_than_the_window():
    gateway = Gateway()
    for _ in range(300):
        gateway.decode(steps=2, drafts=2, accepted=3, speedup=1.5)
    assert (gateway.status().verdict, gateway.status().decode_steps) == ("gains", 200)


def test_a_pin_is_shown_and_earlier_gains_are_forgotten():
    gateway = Gateway().decode(speedup=2)
    gateway.speculation.record_pin(True)
    judged = gateway.decode(steps=5, drafts=0, accepted=0, auto=False, k=0).status()
    assert (judged.verdict, judged.speedup, judged.pinned) == ("idle", None, True)
    assert "K=0 (pinned)" in next(judged.lines())
    assert judged.command.endswith(
        """'{"num_speculative_tokens": "auto"}' http://here/admin/speculation"""
    )


def test_the_drafters_cost_at_k_0_turns_a_seeming_gain_into_a_loss():
    gateway = Gateway()
    gateway.speculation.drafter_share = None
    assert gateway.decode(speedup=1.1).status().verdict == "unmeasured"
    gateway.speculation.drafter_share = 0.2
    judged = gateway.decode(speedup=1.1).status()
    assert (judged.verdict, judged.speedup) == ("loses", 0.88)
    assert "Even at K=0, the drafter takes 20% of a step." in judged.drafter_summary
    assert str(judged.saved).startswith("nothing, and lost 0.0013 GPU-hours")


def test_the_hours_saved_count_each_gpu_and_say_what_they_cover():
    saved = Gateway(gpus=8).decode(speedup=46).status().saved
    assert str(saved) == "1.0 GPU-hours since the start. That covers 25% of the working time."
    assert Gateway(gpus=0).decode(speedup=2).status().saved.gpu_hours is None


@pytest.mark.parametrize(
    ("line", "variables"),
    [
        (
            'm -tp 2 -sc \'{"model": "a b", "num_speculative_tokens": 3, "revision": "x"}\'',
            {},
        ),
        ("--preset qwen3-8b-dspark --no-auth --served-model-name a b", {"DRAFTGATE_PORT": "9"}),
        (
            "--max-spec-tokens 5",
            {
                "DRAFTGATE_MODEL": "$(m)",
                "DRAFTGATE_SPEC_METHOD": "ngram",
                "DRAFTGATE_SPEC_TOKENS": "2",
            },
        ),
    ],
)
def test_the_command_is_the_same_deployment_but_for_the_change(line, variables):
    gateway = Gateway(line=line, variables=variables).decode(auto=False)
    program, command, *words = shlex.split(gateway.status().command)
    was, advised = gateway.deployment, load_deployment(words, {})
    assert (program, command) == ("draftgate", "serve")
    assert advised.model_dump() == with_drafter(was, num_speculative_tokens="auto").model_dump()
    assert engine_options(advised, RELEASES[-1]) == engine_options(was, RELEASES[-1])


def test_no_secret_is_shown_and_no_key_is_lost_by_following_the_advice(monkeypatch, tmp_path):
    line = (
        "m --api-key s3cret-1 s3cret-2 --hf-tok=s3cret-3 --otlp-traces-endpoint http://a:s3cret@b"
    )
    gateway, started_in = Gateway(line=line).decode(auto=False), os.getcwd()
    monkeypatch.chdir(tmp_path)
    assert "s3cret" not in gateway.text + Gateway(variables={"DRAFTGATE_API_KEY": "s3cret"}).text
    assert gateway.status().command.startswith(
        f'cd {started_in} && DRAFTGATE_API_KEY="${{DRAFTGATE_API_KEY:?}}" '
    )
    assert gateway.status().advice.endswith("Add your --hf-token and --otlp-traces-endpoint.")


def test_a_gateway_that_records_is_not_told_to_and_a_fixed_k_that_must_stay_is_tuned():
    gateway = Gateway(line="m -pp 2 --record 'my traffic' --port 1", can_be_auto=False)
    gateway.metrics.registry.counter("records", "Requests recorded.", lambda: 0)
    command = gateway.decode(auto=False).status().command
    assert command == "draftgate tune --model=m -pp=2 '--workload=my traffic' --out=tuned"


def test_a_caller_who_is_not_shown_the_arguments_is_told_where_to_ask():
    text = generate_latest(Gateway().decode(auto=False).metrics.registry).decode()
    judged = assess(Snapshot.parse(text))
    assert (judged.command, "on the gateway's own machine" in judged.advice) == (None, True)


def test_each_key_and_kind_has_a_row_with_its_source_and_its_reason(status):
    gateway = Gateway().decode(speedup=2)  # A step costs 1.25 of the baseline's.
    for name, kind, steps, verified, accepted, predicted in (
        ("chat", "sampled", 500, 1500, 100, 0),
        ("edits", "prediction", 200, 1500, 1200, 900),
        ("extract", "schema", 100, 25, 20, 0),
        ("new", "greedy", 10, 30, 20, 0),
    ):
        counts = {"decode_steps": steps, "decode_tokens": steps + accepted}
        counts |= {"verified_tokens": verified, "accepted_tokens": accepted}
        gateway.metrics.count(name, kind, counts | {"prediction_accepted_tokens": predicted})
    rows = json.loads(status([gateway.text_by("key")], "--by=key", "--json").out)["rows"]
    assert [(row["name"], row["tokens_per_step"], row["source"], row["pays"]) for row in rows] == [
        ("chat", 1.2, "model", False),
        ("edits", 7, "prediction", True),
        ("extract", 1.2, "model", False),
        ("new", 3, "model", None),
    ]
    assert (
        rows[0]["reason"]
        == "The drafter does not know its text: 7% of its draft tokens are accepted."
    )
    assert "a step costs 1.25 of the baseline's" in rows[2]["reason"]
    table = status([gateway.text_by("kind")], "--by=KIND").out.split("\n\n")[1].splitlines()
    assert table[1].endswith(rows[0]["reason"])  # The same requests have the same reason.
    assert table[2].split() == [
        "prediction",
        "200",
        "7.00",
        "predictions",
        "75%,",
        "the",
        "drafter",
        "25%",
        "yes",
    ]
    assert "a valid --api-key" in status([exported()], "--by=key").out


def test_a_row_follows_its_latest_requests_and_starts_anew_with_a_pin():
    gateway = Gateway().decode(speedup=2)

    def rows_after(name, steps, accepted):
        gateway.now += 61
        counts = {"decode_steps": steps, "decode_tokens": steps + accepted}
        counts |= {"verified_tokens": 3 * steps, "accepted_tokens": accepted}
        gateway.metrics.count(name, "greedy", counts)
        return {row.name: (row.decode_steps, row.pays) for row in gateway.status("key").rows}

    gateway.speculation.by_group._clock = lambda: gateway.now
    assert rows_after("busy", 100_000, 200_000) == {"busy": (100_000, True)}
    for _ in range(3):
        rows_after("quiet", 20, 40)
        rows = rows_after("busy", 300, 3)
    assert rows == {"busy": (600, False), "quiet": (60, True)}
    gateway.speculation.record_pin(True)
    assert rows_after("quiet", 60, 0) == {"quiet": (60, False)}


def test_a_models_name_stays_text(status):
    assert "\x1b" not in status([exported(model="a\x1b[2Jb")]).out


def test_watching_covers_only_recent_traffic_and_outlasts_a_restart(status, monkeypatch):
    naps = iter(range(3))

    def sleep(_):
        if next(naps, None) is None:
            raise KeyboardInterrupt

    monkeypatch.setattr("app.cli.status.time", type("Clock", (), {"sleep": staticmethod(sleep)}))
    texts = [exported(speedup=2), exported(speedup=2), "<html>", exported(steps=300, speedup=0.5)]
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
    new = ("draftgate_learning_", "draftgate_drafter_info", "draftgate_drafter_swaps")
    return "".join(line for line in text.splitlines(True) if not any(n in line for n in new))


def test_a_learning_gateway_shows_its_progress(status):
    lengths = {"first": 1.02, "10m": 1.5, "now": 1.61}
    text = learning("training", {"promoted": 3, "rolled_back": 1}, lengths, 0.094, speedup=1.5)
    lines = status([text]).out.splitlines()
    assert "K=3 (auto), checkpoint 0123456789ab" in lines[0]
    assert lines[-5:-2] == [
        "Learning: training. The trainer has taken 9.4% of the time.",
        "Learnt:   acceptance length at first 1.02, 10 minutes ago 1.50, now 1.61",
        "Swaps:    3 promoted, 1 rolled back",
    ]
    answer = json.loads(status([text], "--json").out)
    assert answer["swaps"] == {"promoted": 3, "rejected": 0, "rolled_back": 1, "manual": 0}
    assert answer["learning"]["acceptance_length"] == lengths | {"1d": None, "1h": None}


def test_a_gateway_that_does_not_learn_shows_nothing_of_it(status):
    text = learning("off", speedup=1, accepted=500)
    answer = json.loads(status([text], "--json").out)
    assert (answer["learning"], answer["checkpoint"]) == (None, "0123456789ab")
    assert answer["command"].endswith("--learn=learnt")
    assert "Swaps" not in status([text]).out


WRONG = {"speedup": 0.9, "accepted": 20}


@pytest.mark.parametrize(
    ("state", "swaps", "facts", "advice"),
    [
        ("failed", {}, {"speedup": 1.8}, "The trainer failed"),
        ("failed", {}, {"steps": 5}, "The trainer failed"),
        ("training", {"rejected": 2}, WRONG, "promoted yet. It is still learning"),
        ("training", {"promoted": 1, "rolled_back": 1}, WRONG, "still learning"),
        ("waiting", {}, WRONG | {"auto": False}, "on `auto`"),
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
