"""`draftgate bench` against a small server that can be told to go wrong."""

import asyncio
import json
import socket

import httpx
import numpy
import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from hypothesis import given
from hypothesis import strategies as st

from app.measure.bench.results import LoadResult, percentile, summarise
from app.measure.client.counters import Counters
from app.measure.client.stream import Sample, timed_request

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
TEXT = {"choices": [{"delta": {"content": "three tokens here\u2028"}}]}
END = {"choices": [{"delta": {"content": "."}, "finish_reason": "stop"}]}
USAGE = {"choices": [], "usage": {"completion_tokens": 7}}


def event(data):
    return f"data: {json.dumps(data, ensure_ascii=False)}\r\n\r\n".encode()


@pytest.fixture
def server(serve):
    app = FastAPI()
    state = app.state
    state.events, state.status, state.bodies = [ROLE, TEXT, TEXT, END, USAGE], 200, []
    state.tokenize_error = None
    state.barrier, state.in_flight, state.max_in_flight, state.key = None, 0, 0, None

    @app.get("/v1/models")
    async def models(request: Request):
        if request.headers.get("authorization") != state.key:
            return JSONResponse({"error": "Unauthorized"}, 401)
        return {"data": [{"id": "first"}, {"id": "second"}]}

    @app.post("/tokenize")
    async def tokenize(request: Request):
        if state.tokenize_error:
            return JSONResponse(*state.tokenize_error)
        return {
            "count": len((await request.json())["messages"][0]["content"]),
            "max_model_len": 999,
        }

    @app.get("/metrics")
    async def metrics():
        each = {
            "generation_tokens_total": 7,
            "time_to_first_token_seconds_count": 1,
            "inter_token_latency_seconds_count": 2,
            "spec_decode_num_draft_tokens_total": 8,
            "spec_decode_num_accepted_tokens_total": 4,
        }
        lines = (f"vllm:{name} {1000 + n * len(state.bodies)}\n" for name, n in each.items())
        return PlainTextResponse("".join(lines))

    @app.post("/v1/chat/completions")
    async def chat(request: Request):
        state.bodies.append(await request.json())
        state.in_flight += 1
        state.max_in_flight = max(state.max_in_flight, state.in_flight)
        if state.barrier:
            await state.barrier.wait()
        state.in_flight -= 1
        if state.status != 200:
            return JSONResponse({"error": {"message": "too\x1b[2Jlong"}}, state.status)
        return StreamingResponse([*map(event, state.events), b"data: [DONE]\n\n"])

    state.url = serve(app)
    return state


@pytest.fixture
def bench(draftgate, server):
    return lambda *flags: draftgate("bench", "--url", server.url, "--workload", "chat", *flags)


def test_the_json_counts_tokens_not_chunks_and_leaves_the_warm_up_out(bench, server):
    outcome = bench("--concurrency=1,2", "--requests=4", "--repeats=2", "--max-tokens=99", "--json")
    report = json.loads(outcome.out)
    assert (outcome.code, report["version"], report["model"]) == (0, 1, "first")
    assert [result["concurrency"] for result in report["results"]] == [1, 2]
    for result in report["results"]:
        assert (result["requests"], result["output_tokens"], result["failures"]) == (8, 56, 0)
        assert (result["acceptance_rate"], result["tokens_per_step"]) == (0.5, 3)
        assert len(result["output_tokens_per_second"]["runs"]) == 2
    assert [body["max_tokens"] for body in server.bodies] == [16] * 3 + [99] * 16
    assert "warm-up" in outcome.err


def test_a_prompt_with_no_room_for_its_answer_is_named_and_never_cut(bench, server, write):
    workload = write(f"{'a' * 899}\n\n{'b' * 900}\n", "w.txt")
    outcome = bench(f"--workload={workload}", "--max-tokens=100", "--json")
    assert (outcome.code, json.loads(outcome.out)["too_long"]) == (0, ["line 3"])
    assert {body["messages"][0]["content"] for body in server.bodies} == {"a" * 899}
    assert "No prompt leaves room" in bench(f"--workload={workload}", "--max-tokens=101").err


@pytest.mark.parametrize(
    ("error", "status", "too_long"),
    [
        ({"param": "prompt"}, 400, True),
        ({}, 413, True),
        ({"param": None}, 400, False),
        ("No.", 404, False),
    ],
)
def test_only_a_refusal_for_size_counts_as_too_long(bench, server, error, status, too_long):
    server.tokenize_error = {"error": error}, status
    outcome = bench("--requests=1", "--repeats=1")
    assert ("No prompt leaves room" in outcome.err, bool(server.bodies)) == (too_long, not too_long)


def test_a_conversation_is_refused_for_the_completions_route(bench, write):
    turns = [{"role": role, "content": "a"} for role in ("system", "user")]
    workload = write(f'"a"\n{json.dumps({"messages": turns})}', "w.jsonl")
    outcome = bench(f"--workload={workload}", "--endpoint=completions")
    assert (outcome.code, "line 2: this is a conversation" in outcome.err) == (2, True)


def test_the_concurrency_is_reached_and_never_passed(bench, server):
    server.barrier = asyncio.Barrier(4)
    outcome = bench("--concurrency=4", "--requests=8", "--timeout=20")
    assert outcome.out.splitlines()[-1].split()[-5:] == ["50.0%", "3.00", "0", "of", "24"]
    assert server.max_in_flight == 4


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"status": 400}, "HTTP 400: too [2Jlong"),
        ({"events": [ROLE, TEXT]}, "the stream ended before the answer did"),
        ({"events": [TEXT, END]}, "the server sent no usage"),
        ({"events": [TEXT, {"error": {"message": "died"}}]}, "an error in the stream: died"),
        ({"events": [TEXT, {"choices": [{"finish_reason": "abort"}]}]}, "reason was abort"),
        ({"events": ["words"]}, "not in OpenAI's format"),
    ],
)
def test_a_failed_request_is_counted_with_its_reason(bench, server, fault, reason):
    for name, value in fault.items():
        setattr(server, name, value)
    outcome = bench("--requests=2", "--repeats=1")
    assert outcome.code == 1
    assert "2 of 2" in outcome.out
    assert reason in outcome.out


@pytest.mark.parametrize("path", ["/", "/v1/", "/v1/chat/completions"])
def test_any_usual_form_of_the_url_works(bench, server, path):
    assert bench("--url", server.url.removeprefix("http://") + path, "--repeats=1").code == 0


def test_a_key_is_asked_for_and_sent(bench, server, monkeypatch):
    server.key = "Bearer k"
    assert "--api-key" in bench().err
    monkeypatch.setenv("DRAFTGATE_API_KEY", "k")
    assert bench("--repeats=1").code == 0


def test_a_server_that_is_down_is_one_sentence(bench):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        outcome = bench("--url", f"http://me:s3cret@127.0.0.1:{closed.getsockname()[1]}")
    assert (outcome.code, outcome.err.count("\n")) == (1, 1)
    assert "Cannot reach" in outcome.err
    assert "s3cret" not in outcome.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--concurrency=1,x"], "'x' is not a whole number"),
        (["--concurrency=8", "--requests=4"], "Raise --requests"),
        (["--temperature=nan"], "not a number of at least 0"),
        (["--url=ftp://127.0.0.1"], "not an HTTP address"),
    ],
)
def test_wrong_usage_exits_2_before_any_request(bench, server, flags, message):
    outcome = bench(*flags)
    assert (outcome.code, server.bodies) == (2, [])
    assert message in outcome.err


def test_the_first_token_is_the_first_text_not_the_role():
    now = [10.0]

    async def stream():
        for data in (ROLE, TEXT, TEXT, END, USAGE):
            now[0] += 1
            yield event(data)[:9]  # A chunk may end anywhere.
            yield event(data)[9:]

    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=stream()))
    client = httpx.AsyncClient(transport=transport)
    sample = asyncio.run(timed_request(client, "http://127.0.0.1/", {}, lambda: now[0]))
    assert (sample.first_token_seconds, sample.seconds_per_token) == (2, 2 / 6)


def test_the_summary_matches_a_case_worked_out_on_paper():
    runs = [LoadResult(s, [Sample(101, s / 10, s / 2)], [], Counters()) for s in (1.0, 2.0, 4.0)]
    summary = summarise(1, runs)
    speeds = {"median": 50.5, "spread": 1.5, "runs": [101, 50.5, 25.25]}
    assert summary["output_tokens_per_second"] == speeds
    assert summary["time_to_first_token_ms"] == pytest.approx({"median": 200, "p95": 380})
    assert summary["time_per_token_ms"] == pytest.approx({"median": 10, "p95": 19})
    assert summary["acceptance_rate"] is None


@given(st.lists(st.floats(0, 1e6), min_size=1), st.floats(0, 1))
def test_percentiles_are_those_of_numpy(values, share):
    assert percentile(values, share) == pytest.approx(numpy.quantile(values, share), abs=1e-6)
