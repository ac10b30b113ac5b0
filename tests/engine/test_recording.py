"""`--record` and `draftgate status`, on a real engine."""

import json
import uuid

import pytest

from tests.engine.gateway import KEY, TARGET, eventually

COUNT = {"model": TARGET, "prompt": "cat, dog, fish, " * 4 + "cat", "temperature": 0}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def recorded(gateway):
    files = gateway.server.log.with_name("traffic").glob("*.jsonl")
    return b"".join(path.read_bytes() for path in files)


def record_of(gateway, request_id):
    def lines():
        whole = recorded(gateway).split(b"\n")[:-1]
        return [line for line in whole if request_id.encode() in line]

    eventually(lines)
    (line,) = lines()
    return json.loads(line)


def send(gateway, route, body):
    response = gateway.http.post(route, json=body).raise_for_status()
    return response, record_of(gateway, response.headers["x-request-id"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stop": " fish"},
        {"n": 2, "temperature": 1, "prompt": ["One, two,", "Red and"]},
        {"use_beam_search": True, "n": 2, "max_tokens": 2},
    ],
    ids=["plain", "stop string", "several", "beams"],
)
def test_a_record_has_the_tokens_that_were_sent(ngram, options):
    body = COUNT | {"max_tokens": 9, "return_token_ids": True} | options
    response, record = send(ngram, "/v1/completions", body)
    assert (record["body"], record["status"], record["target"]) == (body, 200, TARGET)
    assert sorted(
        (prompt["token_ids"], answer["token_ids"], answer["finish_reason"])
        for prompt in record["prompts"]
        for answer in prompt["answers"]
    ) == sorted(
        (choice["prompt_token_ids"], choice["token_ids"], choice["finish_reason"])
        for choice in response.json()["choices"]
    )


def test_a_records_acceptance_is_that_of_the_counters(ngram):
    names = ("verified_tokens", "accepted_tokens", "decode_steps", "decode_tokens")
    before = {name: ngram.total(f"draftgate_{name}_total") for name in names}
    _, record = send(ngram, "/v1/completions", COUNT | {"max_tokens": 12})
    counted = {name: ngram.total(f"draftgate_{name}_total") - before[name] for name in names}
    assert {name: record[name] for name in names} == counted
    assert record["accepted_tokens"] > 0


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/chat/completions", {"messages": QUESTION, "max_tokens": 3, "stream": True}),
        ("/v1/responses", {"input": QUESTION, "max_output_tokens": 3}),
        ("/v1/messages", {"messages": QUESTION, "max_tokens": 3}),
    ],
)
def test_every_route_is_recorded_without_the_key(ngram, route, fields):
    _, record = send(ngram, route, {"model": TARGET, "temperature": 0, **fields})
    asked = ngram.http.post("/tokenize", json={"model": TARGET, "messages": QUESTION}).json()
    (prompt,) = record["prompts"]
    assert (record["route"], prompt["token_ids"]) == (route, asked["tokens"])
    assert len(prompt["answers"][0]["token_ids"]) == 3
    assert KEY.encode() not in recorded(ngram)


MCP = {"type": "mcp", "server_label": "wiki"}
ACCESS = {"authorization": "s3cret", "headers": {"X-Wiki": "s3cret"}}


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        ("/v1/responses", {"input": QUESTION, "max_output_tokens": 1}, "tools"),
        ("/v1/messages", {"messages": QUESTION, "max_tokens": 1}, "mcp_servers"),
        ("/v1/chat/completions", {"messages": QUESTION, "max_tokens": 1}, "mcp_servers"),
        ("/v1/chat/completions/batch", {"messages": [QUESTION], "max_tokens": 1}, "mcp_servers"),
        ("/v1/completions", {"prompt": "One, two,", "max_tokens": 1}, "mcp_servers"),
    ],
)
def test_no_route_records_a_tools_credentials(ngram, route, fields, name):
    body = {"model": TARGET, **fields, **({"tool_choice": "none"} if name == "tools" else {})}
    tool = MCP | ACCESS | {"server_url": f"{ngram.url}/s3cret"}
    _, record = send(ngram, route, body | {name: [tool]})
    assert record["body"] == body | {name: [MCP]}
    assert b"s3cret" not in recorded(ngram)


def test_a_stream_whose_client_left_is_recorded_as_cut_off(ngram):
    body = COUNT | {"max_tokens": 900, "ignore_eos": True, "stream": True}
    with ngram.fault("slow"):  # The answer would take a minute, so the client leaves first.
        with ngram.http.stream("POST", "/v1/completions", json=body) as response:
            next(response.iter_lines())
        record = record_of(ngram, response.headers["x-request-id"])
        # A step that is still running would show in the next test's counters.
        eventually(lambda: ngram.total("vllm:num_requests_running") == 0)
    (answer,) = record["prompts"][0]["answers"]
    assert (record["status"], answer["finish_reason"]) == (499, None)
    assert 0 < len(answer["token_ids"]) < 900


def test_a_request_may_opt_out(ngram):
    secret, short = uuid.uuid4().hex, COUNT | {"max_tokens": 1}
    ngram.http.post(
        "/v1/completions", json=short | {"prompt": secret}, headers={"X-Draftgate-Record": "Off"}
    ).raise_for_status()
    send(ngram, "/v1/completions", short)  # Records are written in order.
    assert secret.encode() not in recorded(ngram)
    eventually(lambda: ngram.total("draftgate_records_total") == recorded(ngram).count(b"\n"))


def test_status_reads_the_gateways_own_metrics(ngram, draftgate):
    ngram.tokens([COUNT["prompt"], "Once upon a time"] * 8, 24)
    status = json.loads(draftgate("status", f"--url={ngram.url}", "--json").out)
    assert (status["model"], status["method"], status["ready"]) == (TARGET, "ngram", True)
    assert status["decode_steps"] == ngram.total("draftgate_decode_steps_total")
    assert status["tokens_per_step"] > 1
    assert "K=3" in draftgate("status", f"--url={ngram.url}").out
