"""`docker compose up` with one gateway, from the build to the drain. The tests run in order."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.gateway import eventually

pytestmark = pytest.mark.timeout(1800)
ROUTER = False


def test_once_it_is_healthy_it_serves_with_auto_and_the_lookup_and_no_warning(clone):
    assert clone.http.get("/ready").status_code == 200
    log = clone.compose("logs", "gateway")
    assert "Drafter: ngram, K=auto (0 to 12), lookup=request" in log
    assert "NO API KEY" not in log


def test_smoke_passes(clone):
    smoke = ["draftgate", "smoke", "--prometheus", "http://prometheus:9090"]
    lines = clone.compose("exec", "-T", "gateway", *smoke).splitlines()
    passed = {line.split()[1].rstrip(":") for line in lines if line.startswith("ok")}
    assert passed >= {"ready", "chat", "batch", "prometheus"}


def test_prometheus_saw_the_first_start_and_raised_no_alert(clone):
    eventually(lambda: clone.query("draftgate:serving == 1"))
    assert clone.query("max_over_time(draftgate:first_start[1h])")
    assert clone.query('process_start_time_seconds{job="draftgate"}')
    assert clone.query("max_over_time(ALERTS[1h])") == []
    groups = clone.prometheus.get("/api/v1/rules").json()["data"]["groups"]
    assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}


def test_stop_lets_a_stream_finish_and_exits_with_0(clone):
    body = {"prompt": "a", "max_tokens": 500, "n": 32, "ignore_eos": True, "stream": True}
    with clone.http.stream("POST", "/v1/completions", json=body) as stream:
        lines = stream.iter_lines()
        next(lines)
        with ThreadPoolExecutor(2) as pool:
            stopped, rest = pool.submit(clone.compose, "stop", "gateway"), pool.submit(list, lines)
            eventually(lambda: clone.http.get("/ready").status_code == 503)
            assert not rest.done()
    stopped.result()
    assert sum('"finish_reason":"length"' in line for line in rest.result()) == body["n"]
    state = json.loads(clone.compose("ps", "--all", "--format=json", "gateway"))
    assert (state["State"], state["ExitCode"]) == ("exited", 0)


def test_a_recording_outlives_its_container(clone):
    clone.compose("rm", "--force", "gateway")
    assert "requests-" in clone.compose(
        "run", "--rm", "--entrypoint=ls", "gateway", "/data/traffic"
    )


def test_published_it_needs_a_key_and_prometheus_still_sees_everything(clone):
    # `run` publishes no port, whatever GATEWAY_BIND is.
    clone.configure(GATEWAY_BIND="0.0.0.0")
    assert "--no-auth" in clone.compose("run", "--rm", "gateway", code=2)
    clone.configure(GATEWAY_BIND="127.0.0.1", DRAFTGATE_API_KEY="k", DRAFTGATE_CLOSE_METRICS="true")
    clone.compose("up", "--detach", "--wait", "--wait-timeout=600")
    assert clone.http.get("/metrics").status_code == 401
    clone.compose("exec", "-T", "gateway", "draftgate", "smoke")
    assert "tiny with ngram" in clone.compose("exec", "-T", "gateway", "draftgate", "status")
    eventually(lambda: clone.query("draftgate_key_output_tokens_total > 0"))
