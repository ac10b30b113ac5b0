"""`draftgate smoke` against a stack that can be told to go wrong. tests/deploy has a real one."""

import json

import pytest
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

CHUNK = {"choices": [{"text": "a", "finish_reason": "length"}], "usage": {"completion_tokens": 1}}
SOUND = {
    "ready": 200,
    "key": "k",
    "answer": 200,
    "verified": 4,
    "accepted": 3,
    "query": {"data": {"result": [{"metric": {"model": "m"}}]}},
    "dashboard": 200,
}


@pytest.fixture
def smoke(serve, draftgate):
    def smoke(*flags, **faults):
        app, stack, answered = FastAPI(), SOUND | faults, []

        @app.get("/v1/models")
        async def models(request: Request):
            allowed = stack["key"] in (None, request.headers.get("authorization", "")[7:])
            return JSONResponse({"data": [{"id": "m"}]}, 200 if allowed else 401)

        @app.post("/v1/{route:path}")
        async def generate():
            answered.append(1)
            return StreamingResponse([f"data: {json.dumps(CHUNK)}\n\n"], stack["answer"])

        @app.get("/metrics")
        async def metrics(request: Request):
            if "authorization" not in request.headers:  # As with --close-metrics.
                return Response(status_code=401)
            each = {"draft": stack["verified"], "accepted": stack["accepted"]}
            line = "vllm:spec_decode_num_{}_tokens_total {}\n"
            counts = "".join(line.format(k, n * len(answered)) for k, n in each.items())
            return Response(counts + f'draftgate_ready{{method="{stack.get("method")}"}} 1\n')

        app.get("/ready")(lambda: Response(status_code=stack["ready"]))
        app.get("/api/v1/query")(lambda: stack["query"])
        app.get("/api/dashboards/uid/draftgate")(lambda: Response(status_code=stack["dashboard"]))
        url = serve(app)
        parts = [f"--{name}={url}" for name in ("url", "prometheus", "grafana")]
        return draftgate("smoke", *parts, "--wait=0", *flags)

    return smoke


@pytest.mark.parametrize(
    ("faults", "not_ok", "words"),
    [
        ({}, {}, "12 of 16 draft tokens"),
        ({"key": None}, {"access": "note"}, "No key is needed"),
        ({"answer": 500}, {"chat": "failed", "batch": "failed"}, "500"),
        ({"accepted": 0}, {"drafts": "failed"}, "No draft token was accepted"),
        ({"accepted": 0, "method": "ngram"}, {"drafts": "note"}, "repeats nothing"),
        ({"accepted": 0, "verified": 0}, {"drafts": "note"}, "no drafter"),
        ({"accepted": 0, "verified": 1}, {"drafts": "note"}, "K is 0 at this load"),
        ({"query": {"data": {"result": []}}}, {"prometheus": "failed"}, "/targets"),
        ({"query": ["another server"]}, {"prometheus": "failed"}, "answers no query"),
        ({"dashboard": 404}, {"grafana": "failed"}, "no dashboard"),
        ({"dashboard": 401}, {"grafana": "note"}, "needs a login"),
    ],
)
def test_each_fault_has_its_line(smoke, faults, not_ok, words):
    outcome = smoke("--api-key=k", **faults)
    levels = {name: level for level, name, *_ in map(str.split, outcome.out.splitlines())}
    names = ("ready", "access", "chat", "batch", "drafts", "prometheus", "grafana")
    assert levels == dict.fromkeys(names, "ok") | not_ok
    assert words in outcome.out
    assert outcome.code == ("failed" in not_ok.values())


def test_a_gateway_that_is_never_ready_is_one_sentence(smoke):
    outcome = smoke(ready=503)
    assert (outcome.code, outcome.out) == (1, "")
    assert "was not ready within 0 s" in outcome.err


@pytest.mark.parametrize("name", ["DRAFTGATE_API_KEY", "VLLM_API_KEY", "DRAFTGATE_API_KEY_FILE"])
def test_the_key_comes_from_the_variables_of_the_gateway(smoke, monkeypatch, write, name):
    assert smoke().code == 1
    monkeypatch.setenv(name, write("\ufeff# ours\r\nk\r\n") if name.endswith("FILE") else "k")
    assert smoke().code == 0
