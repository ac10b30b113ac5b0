"""A key's limits on a clock of the test's own, and its series. tests/engine has a real engine."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import generate_latest

from app.errors import RequestError
from app.keys.file import Terms, parse_key_file
from app.keys.quota import Quota, Share, estimate_tokens
from app.keys.ring import KeyFileWatcher, KeyRing
from app.metrics import Metrics
from app.request_context import RequestContext, Usage
from app.server.observe import RequestLog
from tests.fast.test_admin import ADMIN, Speculation
from tests.fast.test_app import Backend, connect
from tests.support import ROOT, Scrape


class Clock:
    now = 0.0


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("app.keys.quota.monotonic", lambda: clock.now)
    return clock


def quota_of(**limits):
    quota = Quota()
    quota.follow(Terms(**limits))
    return quota


def begin(quota, sequences=1, tokens=1):
    share = Share(quota, RequestContext("id", usage=Usage()))
    try:
        quota.admit(share, 1, generates=True)
        quota.reserve(share, sequences, tokens)
    except RequestError as error:
        share.ctx.error = error
        quota.release(share)
    return share


def end(share, tokens):
    share.ctx.usage.output_tokens = tokens
    share.quota.release(share)


def left(quota):
    return {name.decode()[12:]: value.decode() for name, value in quota.headers()}


def ring_of(text):
    ring = KeyRing([])
    ring.load(parse_key_file(Path("keys"), text))
    return ring


def test_a_request_holds_its_estimate_and_pays_what_it_used():
    quota = quota_of(tokens_per_minute=600)
    first = begin(quota, tokens=500)
    assert left(quota) == {"limit-tokens": "600", "remaining-tokens": "100", "reset-tokens": "50s"}
    assert begin(quota, tokens=200).ctx.error.retry_after == 10
    end(first, 5)
    end(first, 5)
    assert (left(quota)["remaining-tokens"], left(quota)["reset-tokens"]) == ("595", "500ms")


def test_an_answer_that_outgrows_its_estimate_counts_while_it_runs(clock):
    quota = quota_of(tokens_per_minute=600)
    begin(quota, tokens=10).ctx.usage.output_tokens = 1205
    assert begin(quota, tokens=5).ctx.error.retry_after == 61
    assert (left(quota)["remaining-tokens"], left(quota)["reset-tokens"]) == ("0", "2m0.5s")
    clock.now = 61
    assert begin(quota, tokens=5).ctx.error is None


def test_a_request_above_a_minutes_tokens_waits_for_a_full_bucket(clock):
    quota = quota_of(tokens_per_minute=600)
    end(begin(quota, tokens=10**30), 100)
    assert begin(quota, tokens=10**30).ctx.error.retry_after == 10
    clock.now = 3600
    assert left(quota)["remaining-tokens"] == "600"


def test_a_flood_is_refused_before_its_bodies_are_read_but_a_large_request_holds_up_nothing(clock):
    def admit(generates=True):
        quota.admit(Share(quota, RequestContext("id")), 1, generates=generates)

    quota = quota_of(tokens_per_minute=600)
    begin(quota, tokens=600)
    assert begin(quota, tokens=500).ctx.error.retry_after == 50
    with pytest.raises(RequestError, match=r"tokens_per_minute=600.* in 50 s"):
        admit()
    admit(generates=False)
    clock.now = 1
    assert begin(quota, tokens=5).ctx.error is None


def test_a_refused_request_uses_nothing_up():
    quota = quota_of(max_sequences=3, requests_per_minute=4, tokens_per_minute=100)
    begin(quota, sequences=2, tokens=60)
    before = left(quota)
    errors = [begin(quota, *asked).ctx.error for asked in [(2, 1), (4, 1), (1, 50)] * 3]
    assert [(error.status, error.retry_after) for error in errors[:3]] == [
        (429, 1),
        (429, None),
        (429, 6),
    ]
    assert left(quota) == before
    assert (before["limit-requests"], before["remaining-requests"]) == ("3", "1")


def test_the_wait_for_a_sequence_grows_with_the_age_of_what_runs():
    quota = quota_of(max_sequences=1)
    begin(quota).ctx.started_at -= 7
    assert 7 <= begin(quota).ctx.error.retry_after <= 30


def test_a_new_limit_applies_to_what_is_in_use():
    quota = quota_of(max_sequences=4, tokens_per_minute=100)
    running = begin(quota, sequences=3, tokens=80)
    quota.follow(Terms(max_sequences=2, tokens_per_minute=1000))
    assert "max_sequences=2" in begin(quota).ctx.error.message
    assert left(quota)["remaining-tokens"] == "920"
    end(running, 0)
    assert begin(quota, sequences=2, tokens=1000).ctx.error is None


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 300), st.booleans()), max_size=40))
def test_no_order_of_requests_passes_a_limit_or_loses_a_share(requests):
    quota, running, used = quota_of(max_sequences=4, tokens_per_minute=1000), [], 0
    for sequences, tokens, one_ends in requests:
        if (share := begin(quota, sequences, tokens)).ctx.error is None:
            running.append((share, sequences, tokens))
        assert sum(one[1] for one in running) <= 4
        assert used + sum(one[2] for one in running) <= 1000
        if one_ends and running:
            share, _, tokens = running.pop(0)
            end(share, tokens // 2)
            used += tokens // 2
    for share, *_ in running:
        end(share, 0)
    assert left(quota)["remaining-requests"] == "4"
    assert left(quota)["remaining-tokens"] == str(1000 - used)


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({}, 256),
        ({"max_tokens": "7"}, 7),
        ({"max_tokens": 7, "max_completion_tokens": 9}, 9),
        ({"max_output_tokens": 5}, 5),
        ({"max_tokens": -(10**9)}, 256),
        ({"max_tokens": [1]}, 256),
    ],
)
def test_the_estimate_is_the_text_and_the_longest_answers(fields, answer):
    assert estimate_tokens(b"a" * 400, fields, 3) == 100 + 3 * answer


def test_an_image_is_not_estimated_as_text():
    body = {"url": f"data:image/png;base64,{'A' * 10**6}", "data": "A" * 10**6, "max_tokens": 1}
    assert estimate_tokens(json.dumps(body).encode(), body, 1) < 20


def test_keys_share_a_limit_only_if_they_share_a_name(clock):
    lines = ["old name=a", "new name=a", "other name=b", "bare", "bare-too"]
    client = connect(keys=ring_of("".join(f"{line} requests_per_minute=1\n" for line in lines)))

    def get(key):
        return client.get("/v1/share/1", headers={"x-api-key": key})

    assert [get(line.split()[0]).status_code for line in lines] == [200, 429, 200, 200, 200]
    clock.now = 0.75
    refused = get("old")
    assert refused.json()["error"]["type"] == "rate_limit_error"
    assert {k: v for k, v in refused.headers.items() if "retry" in k or "ratelimit" in k} == {
        "retry-after": "60",
        "retry-after-ms": "59250",
        "x-ratelimit-limit-requests": "1",
        "x-ratelimit-remaining-requests": "0",
        "x-ratelimit-reset-requests": "59.25s",
    }
    clock.now = 60.01
    assert get("new").status_code == 200
    assert (
        Scrape(client.get("/metrics").text).value("draftgate_refusals_total", reason="rate_limit")
        == 2
    )


def test_each_outcome_is_counted_and_a_probe_is_not():
    client = connect(
        keys=ring_of("k name=a requests_per_minute=3\nj name=idle"), close_metrics=True
    )
    client.headers["x-api-key"] = "k"
    client.queue.phase = "starting"
    client.get("/v1/share/1")
    client.queue.phase = "ready"
    for path in ("/metrics", "/v1/share/1", "/v1/share/0", "/missing", "/v1/share/1"):
        client.get(path)
    seen = Scrape(client.get("/metrics").text)
    assert seen.values("draftgate_key_requests_total", key_name="idle") == [0] * 6
    counts = {
        s.labels["outcome"]: s.value for s in seen.samples if s.value and "outcome" in s.labels
    }
    assert counts == dict.fromkeys(["refused", "completed", "failed", "invalid", "limited"], 1)


def test_with_many_names_only_those_in_use_have_series():
    model = 'a"b\\c\nd'
    metrics, names = Metrics(model, "none", 0, 60).keys, [f"n{n}" for n in range(201)]
    for total in (7, 14):
        metrics.finished(RequestContext("id", key_name="n5", usage=Usage(3, 7)), 200)
        seen = Scrape(metrics.export(names).decode())
        assert seen.value("draftgate_key_output_tokens_total", model=model, key_name="n5") == total
        assert len(seen.samples) == 9


def test_every_series_of_the_keys_is_in_the_manual():
    metrics = Metrics("m", "none", 0, 60)
    KeyFileWatcher(parse_key_file(Path("keys"), "k"), ring_of("k"), metrics.registry)
    seen = Scrape((generate_latest(metrics.registry) + metrics.keys.export(["a"])).decode())
    names = {sample.name for sample in seen.samples if sample.name.startswith("draftgate_key")}
    manual = (ROOT / "docs/metrics.md").read_text()
    assert (len(names), [name for name in names if f"`{name}" not in manual]) == (11, [])


@pytest.mark.parametrize("keys", [(), ["client"]])
@pytest.mark.parametrize(
    ("closed", "admin_key", "admitted"),
    [(True, "admin", ["admin"]), (True, None, []), (False, "admin", None)],
)
def test_adapters_can_be_kept_for_the_admin_key(keys, closed, admin_key, admitted):
    backend = Backend()
    backend.speculation = Speculation()
    client = connect(backend, keys, admin_key, close_adapters=closed)
    callers = {"admin": ADMIN, "client": {"x-api-key": "client"}}
    for route in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        passed = [n for n, h in callers.items() if client.post(route, headers=h).status_code != 401]
        assert passed == (list(keys or callers) if admitted is None else admitted)


@pytest.mark.parametrize(
    ("baggage", "status", "rest"),
    [
        ("draftgate-key=k,1", 200, None),
        ("a=b;c, draftgate-record=,draftgate-request-id=r1,draftgate-key=k,1", 200, "a=b;c"),
        ("draftgate-key=", 401, None),
        ("a=draftgate-key=k,1", 401, "a=draftgate-key=k,1"),
    ],
)
def test_a_key_in_baggage_is_checked_and_goes_no_further(baggage, status, rest):
    seen = []

    class Traced(Backend):
        def attach(self, app):
            super().attach(app)

            @app.middleware("http")
            async def trace(request, call_next):
                seen.append(request.headers.get("baggage"))
                return await call_next(request)

    response = connect(Traced(), ["k,1"]).get("/v1/share/1", headers={"baggage": baggage})
    assert (response.status_code, seen) == (status, [rest])
    assert (response.headers["x-request-id"] == "r1") == ("r1" in baggage)


def test_an_adapters_name_stays_one_field_of_one_line(capsys):
    ctx = RequestContext("id", usage=Usage(), key_name="search", adapter='a status=200\n"')
    RequestLog("text", "base").write({"method": "POST"}, ctx, "/v1/completions", 400, 1)
    (line,) = capsys.readouterr().out.splitlines()
    assert " key_name=search " in line
    assert r' model="a status=200\n\"" ' in line
