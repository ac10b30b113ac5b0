"""`draftgate bench` sends each record as it was logged, and judges whether a rate is held."""

import asyncio
import json
import random
import sqlite3
import time
from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

from app.measure.bench.holding import Limits, highest_held, why_not_held
from app.measure.bench.results import LoadResult
from app.measure.client.arrivals import Arrivals
from app.measure.client.context_filter import fitting
from app.measure.client.counters import Counters
from app.measure.client.endpoint import Endpoint
from app.measure.client.load import run_load
from app.measure.client.spec import LoadSpec
from app.measure.client.stream import UNSTREAMED, Sample, timed_request, with_hint
from app.training.requests import Requests
from app.workloads import Prompt, read_workload
from tests.fast.test_workload_shapes import recorded
from tests.fast.toy import CONTEXT, Toy, as_events, text_of

FIELDS = {
    "tools": [{"type": "function", "function": {"name": "f"}}],
    "response_format": {"type": "json_object"},
    "prediction": {"type": "content", "content": "{}"},
    "temperature": 0.7,
    "top_p": 0.9,
    "max_tokens": 5,
}


def user(text):
    return [{"role": "user", "content": text}]


def prompt(text="q", **fields):
    return Prompt(user(text), text, **fields)


@pytest.fixture
def toy():
    return Toy()


@pytest.fixture
def bench(draftgate, serve, write, toy):
    url = serve(toy.app())

    def bench(records, *flags):
        toy.bodies.clear()
        workload = write("\n".join(map(json.dumps, records)), "log.jsonl")
        flags = [f"--workload={workload}", "--repeats=1", "--warm-up=0", *flags]
        return draftgate("bench", f"--url={url}", *flags)

    return bench


def test_the_sample_is_seeded_and_said(bench, toy):
    records = [{"prompt": str(number)} for number in range(2000)]

    def drawn(*flags):
        report = json.loads(bench(records, "--max-tokens=1", "--json", *flags).out)
        return [int(text_of(body)) for body in toy.bodies], report["sample"]

    numbers, sample = drawn()
    assert max(numbers) > 1000
    assert sample.items() >= {"requests": 8, "total": 2000, "skipped": 0, "seed": 0}.items()
    assert drawn("--seed=0")[0] == numbers != drawn("--seed=1")[0]
    assert drawn("--in-order")[0] == list(range(8))
    assert bench(records, "--max-tokens=1").out.splitlines()[1:3] == [
        "Sample: 8 of 2,000 requests, drawn with seed 0.",
        "By default: temperature 0 (8).",
    ]


def test_a_records_fields_are_kept_unless_a_flag_overrides_them(bench, toy):
    records = [{"body": {"model": "theirs", "messages": user("q"), **FIELDS}}]
    report = json.loads(bench(records, "--json").out)
    assert toy.bodies[0].items() >= (FIELDS | {"model": "toy"}).items()
    assert set(report["from_records"]) == {*FIELDS, "length"} - {"max_tokens"}
    assert (report["overridden"], report["max_tokens"], report["temperature"]) == ({}, 128, 0)

    outcome = bench(records, "--temperature=0", "--max-tokens=3")
    assert toy.bodies[0].items() >= (FIELDS | {"temperature": 0, "max_tokens": 3}).items()
    assert "Overridden: length (1), temperature (1)." in outcome.out


def test_tool_requests_ask_only_vllm_for_token_ids(bench, toy):
    for toy.metrics in (True, False):
        bench([{"body": {"messages": user("q"), **FIELDS}}], "--requests=1")
        assert ("return_token_ids" in toy.bodies[0]) == toy.metrics


@pytest.mark.parametrize(
    ("answer_tokens", "extra", "flag", "length"),
    [
        (7, {"max_tokens": 9}, None, 7),
        (0, {"max_tokens": 9}, None, 9),
        (None, {"max_completion_tokens": 11, "max_tokens": 9}, None, 11),
        (None, {"max_tokens": None}, None, 128),
        (7, {"max_completion_tokens": 11}, 3, 3),
    ],
)
def test_the_length(answer_tokens, extra, flag, length):
    one = prompt(answer_tokens=answer_tokens, extra=extra | {"min_tokens": 8})
    body = LoadSpec("m", [one], flag).body(0)
    assert (body["max_tokens"], body["min_tokens"]) == (length, min(8, length))
    assert "max_completion_tokens" not in body


def test_a_logged_request_with_no_temperature_leaves_it_to_the_server():
    load = LoadSpec("m", [prompt(), prompt(arrived_at=1)])
    plain, logged = load.bodies(2)
    assert load.defaults_used() == {
        "length 128": 2,
        "temperature 0": 1,
        "the server's temperature": 1,
    }
    assert (plain["temperature"], "temperature" in logged) == (0, False)


@pytest.mark.parametrize("field", [{"use_beam_search": True, "n": 2}, {"prompt_logprobs": 1}])
def test_a_request_that_vllm_cannot_stream_is_sent_whole_and_timed(field):
    now = [0]

    def answer(request):
        assert json.loads(request.content).keys().isdisjoint({"stream", "stream_options"})
        now[0] += 6
        choices = [
            {"index": n, "message": {"content": "ab"[n]}, "finish_reason": "length"} for n in (0, 1)
        ]
        return httpx.Response(200, json={"choices": choices, "usage": {"completion_tokens": 6}})

    client = httpx.AsyncClient(transport=httpx.MockTransport(answer))
    sample = asyncio.run(timed_request(client, "http://127.0.0.1/", field, lambda: now[0]))
    assert (sample.tokens, sample.seconds, sample.seconds_per_token, sample.text) == (6, 6, 2, "a")


def test_several_answers_are_never_greedy_and_a_beam_search_keeps_its_width():
    prompts = [prompt(extra={"n": 2}), prompt(extra={"n": 2, "use_beam_search": True})]
    assert "temperature" not in LoadSpec("m", prompts).body(0)
    assert [body.get("n") for body in LoadSpec("m", prompts, temperature=0).bodies(2)] == [None, 2]


def test_recorded_embeddings_and_a_prompt_that_asks_to_be_cut_are_not_left_out(serve, toy, write):
    records = recorded("/v1/completions", {"prompt_embeds": ["AA", "BB"]}, 3, 4) + recorded(
        "/v1/completions", {"prompt": "x" * CONTEXT, "truncate_prompt_tokens": 9}, 5
    )
    prompts = read_workload(write(records, "w"))
    fitted = asyncio.run(fitting(Endpoint(serve(toy.app())), "m", prompts, 3, None, chat=True))
    first, second, third = LoadSpec("m", fitted.prompts).bodies(3)
    assert first == {"model": "m", "prompt_embeds": "AA", "max_tokens": 3}
    assert (second["prompt_embeds"], third["truncate_prompt_tokens"]) == ("BB", 9)


ODD_RECORDING = b"".join(
    [
        recorded("/v1/chat/completions/batch", {"messages": [user("a"), user("b")]}, 3, 3),
        recorded("/v1/completions", {"prompt": "c", "use_beam_search": True, "n": 2}, 3),
        recorded("/v1/completions", {"prompt": "d", "prompt_logprobs": 1}, 3),
        recorded("/v1/completions", {"prompt": "e", "prediction": {"content": "\ud83d"}}, 3),
    ]
)


def test_verify_takes_every_kind_of_recorded_request(draftgate, serve, write, prompt_counters):
    toy = Toy(1)
    servers = [f"--url={serve(toy.app())}", f"--reference-url={serve(Toy(2, drafts=False).app())}"]
    outcome = draftgate("verify", *servers, f"--workload={write(ODD_RECORDING, 'w')}")
    assert outcome.code == 0
    assert set(map(text_of, toy.bodies)) >= set("abcde")
    assert not any(name in body for body in toy.bodies for name in UNSTREAMED)


def test_train_can_stream_the_answer_to_every_kind_of_recorded_request(write):
    options = SimpleNamespace(model="m", max_tokens=None, temperature=0, chat=True)
    requests = Requests(SimpleNamespace(db=sqlite3.connect(":memory:")), options)
    bodies = requests.load(read_workload(write(ODD_RECORDING, "w"))).bodies(5)
    assert list(map(text_of, bodies)) == list("abcde")
    assert not any(name in body for body in bodies for name in (*UNSTREAMED, "n"))
    assert b'"?"' in httpx.Request("POST", "http://127.0.0.1/", json=bodies).content


def test_a_raw_request_goes_to_the_completions_route(serve):
    app, seen = FastAPI(), []

    @app.post("/v1/{route:path}")
    async def answer(route: str, request: Request):
        seen.append((route, (await request.json()).get("prompt")))
        return StreamingResponse(as_events("a", 1, chat=False))

    load = LoadSpec("m", [prompt(), Prompt(user([5, 6]), "line 2", raw=True)])
    asyncio.run(run_load(Endpoint(serve(app)), load, 2, 1))
    assert seen == [("chat/completions", None), ("completions", [5, 6])]


def test_a_prompt_of_token_ids_is_measured_by_their_number(serve, toy):
    prompts = [Prompt(user([1] * n), str(n), raw=True) for n in (CONTEXT - 1, CONTEXT)]
    fitted = asyncio.run(fitting(Endpoint(serve(toy.app())), "m", prompts, 2, 1, chat=True))
    assert fitted.too_long == [str(CONTEXT)]


def test_each_run_has_one_salt_of_its_own_where_the_server_is_vllm(bench, toy):
    def salts(*flags):
        bench(["a", "b"], "--requests=2", "--repeats=2", "--max-tokens=1", *flags)
        return [body.get("cache_salt") for body in toy.bodies]

    first, second, third, fourth = salts()
    assert first == second != third == fourth
    assert salts("--in-order") == [None] * 4
    toy.metrics = False
    assert salts() == [None] * 4


def test_clients_with_salts_of_their_own_stay_apart():
    prompts = [prompt(extra={"cache_salt": salt}) for salt in "aab"]
    first, second, third = (b["cache_salt"] for b in LoadSpec("m", prompts, salt="s").bodies(3))
    assert first == second != third


@pytest.mark.parametrize("pace", ["--concurrency=2", "--rate=1000"])
def test_a_later_turn_carries_the_live_answers(bench, toy, pace):
    records = [{"turns": [f"{name}{turn}" for turn in range(3)]} for name in "ab"]
    assert bench(records, pace, "--requests=6", "--max-tokens=2").code == 0
    sent = {text_of(body): body for body in toy.bodies}
    for name in "ab":
        expected = []
        for text in (f"{name}{turn}" for turn in range(3)):
            assert sent[text]["messages"] == [*expected, *user(text)]
            answer = "".join(row[0] for row in toy.complete(text, sent[text]))
            expected += [*user(text), {"role": "assistant", "content": answer}]
    assert len({body["cache_salt"] for body in toy.bodies}) == 1


def test_too_few_conversations_for_the_concurrency_are_said(bench):
    outcome = bench([{"turns": list("abcd")}], "--concurrency=4", "--requests=4", "--max-tokens=1")
    assert "keep only 1 in flight, not 4" in outcome.err


def test_a_later_turn_needs_room_for_the_earlier_answers(bench):
    flags = [f"--max-tokens={CONTEXT // 2}", "--requests=1", "--json"]
    report = json.loads(bench([{"turns": ["a", "b"]}], *flags).out)
    assert (report["sample"]["requests"], len(report["too_long"])) == (1, 1)


def test_a_turn_after_a_failure_is_counted_and_not_sent(bench, toy):
    toy.refuses = "messages", 500
    outcome = bench([{"turns": ["a", "b"]}], "--requests=2")
    assert (outcome.code, len(toy.bodies)) == (1, 1)
    assert "1 failed at concurrency 1: not sent, since the turn before it failed" in outcome.out


@pytest.mark.parametrize(
    ("refusal", "cure"),
    [
        ('HTTP 400: "auto" tool choice requires --tool-call-parser', "Its record has tools"),
        ("HTTP 400: This model's maximum context length is 8 tokens", "--max-model-len"),
        ("HTTP 400: m is not a multimodal model", "take it out of the workload"),
    ],
)
def test_a_refusal_names_its_fix(refusal, cure):
    assert cure in with_hint(refusal).removeprefix(refusal)


def timed(*choices, tokens):
    """Each choice comes in a chunk of its own, a second after the last."""
    now = [0]

    async def stream():
        events = [{"choices": [choice]} for choice in choices]
        for event in [*events, {"usage": {"completion_tokens": tokens}}]:
            now[0] += 1
            yield f"data: {json.dumps(event)}\n\n".encode()

    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=stream()))
    client = httpx.AsyncClient(transport=transport)
    return asyncio.run(timed_request(client, "http://127.0.0.1/", {}, lambda: now[0]))


@pytest.mark.parametrize(
    "first",
    [
        {"delta": {"reasoning": "hm"}},
        {"delta": {"tool_calls": [{"function": {"name": "f"}}]}},
        {"delta": {}, "token_ids": [5]},
    ],
)
def test_reasoning_tool_calls_and_held_back_tokens_are_timed(first):
    last = {"delta": {"content": "a"}, "finish_reason": "stop"}
    sample = timed({"delta": {"role": "assistant"}}, first, last, tokens=5)
    assert (sample.first_token_seconds, sample.seconds_per_token, sample.text) == (2, 1 / 4, "a")


def test_several_answers_to_one_request_do_not_shorten_the_time_per_token():
    chunks = [{"index": n, "delta": {"content": str(n)}, "finish_reason": "stop"} for n in (0, 1)]
    sample = timed(*chunks, tokens=10)
    assert (sample.seconds_per_token, sample.text) == (1 / 4, "0")


def test_an_open_loop_does_not_wait_for_answers(serve):
    app, everyone = FastAPI(), asyncio.Barrier(5)

    @app.post("/v1/chat/completions")
    async def answer():
        await everyone.wait()
        return StreamingResponse(as_events("a", 1, chat=True))

    load, times = LoadSpec("m", [prompt()]), [0, 0.01, 0.02, 0.03, 0.2]
    run = asyncio.run(run_load(Endpoint(serve(app), timeout=60), load, 5, Arrivals(times, 20)))
    assert [sample.due_seconds for sample in run.samples] == times
    assert run.samples[0].first_token_seconds > 0.19


def test_latency_counts_from_the_schedule_when_the_client_is_late(serve, toy):
    class Slow(Endpoint):
        def client(self):
            time.sleep(0.2)
            return super().client()

    load = LoadSpec("m", [prompt()], 1)
    run = asyncio.run(run_load(Slow(serve(toy.app())), load, 1, Arrivals([0], 1)))
    assert run.samples[0].first_token_seconds >= 0.2


def test_a_fixed_rate_is_exact_and_spreads_a_conversation_over_the_run():
    turns = [prompt(conversation=str(number // 4)) for number in range(100)]
    times = Arrivals.at_rate(LoadSpec("m", turns), 100, rate=9).times
    assert (min(times), max(times)) == (0, 11)
    assert all(times[n + 1] - times[n] > 1 for n in range(100) if n % 4 < 3)


def test_recorded_times_are_sped_up():
    arrivals = Arrivals.recorded([prompt(arrived_at=at) for at in (100, 101, 108)], speed=4)
    assert (arrivals.times, arrivals.rate) == ([0, 0.25, 2], 1)


def test_bench_replays_a_window_of_arrivals_and_reports_each_factor(bench, toy):
    records = [{"prompt": str(n), "timestamp": 1_700_000_000 + n} for n in reversed(range(900))]
    flags = ["--arrivals=100,200x", "--requests=16", "--max-tokens=1"]
    report = json.loads(bench(records, *flags, "--first-token-limit=0.001", "--json").out)
    numbers = sorted(int(text_of(body)) for body in toy.bodies[:16])
    assert numbers == list(range(numbers[0], numbers[0] + 16))
    for result, speed in zip(report["results"], (100, 200), strict=True):
        assert (result["concurrency"], result["rate"], result["speed"]) == (None, speed, speed)
        assert "over the limit of 0.001" in result["why_not_held"]
    assert report["highest_rate_held"] is None
    assert "The lowest rate is not held." in bench(records, *flags, "--first-token-limit=0.001").out


def test_limits_give_the_highest_concurrency_too(bench):
    outcome = bench(["a"], "--concurrency=1,2", "--max-tokens=1", "--first-token-limit=1e9")
    assert "The highest load held is concurrency 2. No higher one was tried." in outcome.out


@pytest.mark.parametrize(
    ("records", "flags", "message"),
    [
        (["a", "b"], ["--arrivals=1"], "arrival times"),
        ([{"prompt": "a", "timestamp": 1_700_000_000}] * 2, ["--arrivals=1"], "at one time"),
        (["a"], ["--rate=0"], "not a number of at least"),
        (["a"], ["--rate=1", "--concurrency=2"], "not allowed with"),
        (["a"], ["--rate=1,2", "--requests=8,8,8"], "one for each of --rate"),
        (["a"], ["--rate=1", "--requests=1"], "Raise --requests"),
    ],
)
def test_wrong_usage_of_an_open_loop_exits_2(bench, toy, records, flags, message):
    outcome = bench(records, *flags)
    assert (outcome.code, toy.bodies) == (2, [])
    assert message in outcome.err


def simulated(arrivals, seed):
    """A server that does one request's work a second, and batches up to 8 at no more cost."""
    chance = random.Random(seed)
    work = [chance.uniform(0.2, 1.8) for _ in arrivals.times]
    left, ended, now, step = [one * len(work) / sum(work) for one in work], {}, 0, 0.05
    while len(ended) < len(left):
        batch = [n for n, at in enumerate(arrivals.times) if at <= now and n not in ended][:8]
        now += step
        for number in batch:
            left[number] -= step / max(4, len(batch))
            if left[number] <= 0:
                ended[number] = now
    samples = [Sample(9, 0, ended[n] - at, due_seconds=at) for n, at in enumerate(arrivals.times)]
    return LoadResult(now, samples, [], Counters())


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("rate", "reason"), [(0.3, None), (0.7, None), (1.4, "backlog grows"), (9, "overloaded")]
)
def test_a_rate_over_a_servers_capacity_is_not_held(seed, rate, reason):
    arrivals = Arrivals.at_rate(LoadSpec("m", [prompt()]), 128, rate, seed)
    why = why_not_held([simulated(arrivals, seed)], arrivals, Limits())
    assert why is None if reason is None else reason in why


@pytest.mark.parametrize(
    ("count", "failures", "limits", "reason"),
    [
        (16, [], Limits(10, 20), None),
        (16, [], Limits(9, 20), "the p95 TPOT is 10.0 ms, over the limit of 9 ms"),
        (
            16,
            [],
            Limits(10, 19),
            "the p95 TTFT is 20.0 ms, over the limit of 19 ms",
        ),
        (16, ["HTTP 503"], Limits(), "1 of its requests failed"),
        (
            15,
            [],
            Limits(),
            "it takes 16 requests to tell whether a backlog grows. Raise --requests",
        ),
    ],
)
def test_what_else_a_held_rate_needs(count, failures, limits, reason):
    samples = [Sample(2, 0.02, 0.01, due_seconds=at) for at in range(count)]
    run = LoadResult(count, samples, failures, Counters())
    assert why_not_held([run], Arrivals(range(count), 1), limits) == reason


def test_the_highest_rate_held_is_below_the_first_that_is_not():
    assert highest_held({8: None, 1: None, 4: "slow", 2: None}) == 2


def test_turns_that_cannot_keep_to_their_times_are_a_backlog():
    samples = [Sample(2, 1, 1, due_seconds=2 * turn) for turn in range(16)]
    run = LoadResult(32, samples, [], Counters())
    assert why_not_held([run], Arrivals(range(16), 1), Limits()) == (
        "the backlog grows: answers fall 1.00 s further behind each second, "
        "and 15 turns had to wait for their conversation's last answer"
    )
