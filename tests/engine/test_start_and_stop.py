"""How a gateway starts, stops and fails. Each test needs an engine of its own."""

import json
import os
import re
import signal
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import trustme

from testkit.fuzz.answers import plain_request
from testkit.process import leftovers
from tests.engine.floors import at_the_floors
from tests.engine.gateway import FAULTS, PLUGINS, TARGET, eventually, serving, starting
from tests.engine.installing import OFFLINE, environment_with_vllm, pip_install, repository, run
from tests.support import DRAFTGATE, ROOT

SMALL = ["--port={port}", "--max-num-seqs=4"]
VARIABLES = {"PYTHONPATH": PLUGINS}


def command(model, *flags, program=DRAFTGATE):
    return [program, "serve", model, *SMALL, "--dtype=float32", FAULTS, *flags]


def open_stream(gateway):
    request = {"model": gateway.model, "prompt": "a", "max_tokens": 100, "temperature": 0}
    return gateway.openai.completions.create(**request, stream=True)


def last_line(gateway, code, children=()):
    assert gateway.process.wait(120) == code
    assert leftovers(children) == []
    return gateway.log.splitlines()[-1]


def test_the_wheel_serves_at_the_floors_and_sigterm_drains(tmp_path, tiny_model):
    source = repository(tmp_path / "source")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", *OFFLINE, source, cwd=tmp_path)
    environment = environment_with_vllm(tmp_path / "venv")
    assert pip_install(environment, *tmp_path.glob("*.whl")) == ["draftgate"]
    requires = run(environment / "bin/python", "-m", "pip", "show", "draftgate")
    assert not re.search("^Requires:.*(vllm|torch)", requires, re.MULTILINE)

    program = environment / "bin/draftgate"
    paths = f"{at_the_floors(tmp_path / 'floors', beside_vllm=True)}{os.pathsep}{PLUGINS}"
    with serving(command(tiny_model, program=program), tmp_path, PYTHONPATH=paths) as gateway:
        wrong = gateway.http.post("/v1/chat/completions", json={"messages": [1]})
        assert wrong.json()["error"]["param"].startswith("messages.0")
        assert gateway.http.post("/v1/completions", content=b"[" * 99).status_code == 400
        assert gateway.total("draftgate_requests_total", status="400") == 2
        flags = ["--url", gateway.url, "--workload=chat", "--max-tokens=4"]
        assert "0 of 24" in run(program, "bench", *flags, cwd=tmp_path)
        children = gateway.children()
        with gateway.fault("pause"):
            stream = open_stream(gateway)
            gateway.process.send_signal(signal.SIGTERM)
            assert gateway.probes() == (200, 503)
            with pytest.raises(openai.InternalServerError, match="shutting down") as refusal:
                open_stream(gateway)
            assert refusal.value.response.headers["retry-after"]
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert gateway.process.wait(120) == 0
        eventually(lambda: not leftovers(children))
        assert "Traceback" not in gateway.log


def test_make_run_prints_a_curl_line_that_works(tmp_path):
    make = ["make", "-C", ROOT, "run", f"MODEL={TARGET}", f"ARGS={' '.join(SMALL)}"]
    with serving(make, tmp_path, HF_HUB_OFFLINE=None) as gateway:
        assert f"ready at {gateway.url}\n" in gateway.log
        assert "Drafter: ngram, K=auto (0 to 12)" in gateway.log
        assert re.search("Warm-up: [1-9][0-9]* of [0-9]+ draft tokens were accepted", gateway.log)
        answer = json.loads(run("sh", "-c", re.search("Try: +(curl .*)", gateway.log)[1]))
    assert "def reverse" in answer["choices"][0]["message"]["content"]


def test_ctrl_c_spares_the_engine_and_the_end_of_the_grace_is_an_error_event(tmp_path, tiny_model):
    with serving(command(tiny_model, "--shutdown-timeout=3"), tmp_path, **VARIABLES) as gateway:
        with gateway.fault("slow"):
            stream = open_stream(gateway)
            os.killpg(gateway.process.pid, signal.SIGINT)
            with pytest.raises(openai.APIError, match="shut down before this answer"):
                list(stream)
        assert gateway.process.wait(120) == 0
        assert "SIGINT" not in gateway.log
        assert "Traceback" not in gateway.log


def test_over_tls_every_waiting_client_hears_of_a_dead_engine(tmp_path, tiny_model):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    flags = ["--ssl-certfile=pem", "--ssl-keyfile=pem"]
    routes = ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"]
    with serving(command(tiny_model, *flags), tmp_path, trust, **VARIABLES) as gateway:
        assert f"ready at {gateway.url}\n" in gateway.log
        children = [child for child in gateway.children() if "tracker" not in str(child.cmdline())]
        requests = [
            (route, plain_request(route, gateway.model, "a", 9) | {"stream": stream})
            for route in routes
            for stream in (False, True)
        ]
        with gateway.fault("pause"), ThreadPoolExecutor(len(requests)) as pool:
            answers = [pool.submit(gateway.http.post, route, json=body) for route, body in requests]
            eventually(lambda: gateway.total("draftgate_queue_length") == len(requests))
            gateway.server.engine_core().kill()
            assert all("The engine has stopped" in answer.result().text for answer in answers)
        assert gateway.probes() == (503, 503)
        assert re.match("draftgate serve: The engine died.*memory", last_line(gateway, 1, children))
        assert len(re.findall("method=POST .* status=503", gateway.log)) == len(requests)


def test_a_long_prefill_is_no_hang_and_a_step_that_never_ends_is_one(tmp_path, tiny_model):
    flags = ["--stall-timeout=3", "--max-num-batched-tokens=16"]
    with serving(command(tiny_model, *flags), tmp_path, **VARIABLES) as gateway:
        with gateway.fault("slow"):  # The prefill takes 20 steps, which is at least 5 s.
            start = time.monotonic()
            assert len(gateway.tokens("a" * 320, 1)[0]) == 1
            assert time.monotonic() - start > 3
        core = gateway.server.engine_core()
        with gateway.fault("pause"):
            with pytest.raises(openai.APIError, match="The engine has stopped"):
                list(open_stream(gateway))
            assert gateway.probes() == (503, 503)
            assert re.search("The engine hung.*--stall-timeout", last_line(gateway, 1, [core]))


def while_loading(tmp_path, tiny_model, end, code):
    (tmp_path / "pause-loading").touch()
    with starting(command(tiny_model), tmp_path, **VARIABLES) as gateway:
        gateway.server.wait_for("/health")
        eventually((tmp_path / "waiting").exists)
        assert gateway.probes() == (200, 503)
        assert gateway.total("draftgate_ready") == 0
        assert "still loading" in gateway.http.post("/v1/completions", json={}).text
        children = gateway.children()
        # There is something to leave behind, so the check below is able to fail.
        assert any("/dev/shm" in name for name in leftovers(children))
        end(gateway.process)
        assert gateway.process.wait(120) == code
        eventually(lambda: not leftovers(children))
        with pytest.raises(httpx.TransportError):
            gateway.probes()


def test_health_answers_while_loading_and_sigterm_then_leaves_nothing(tmp_path, tiny_model):
    while_loading(tmp_path, tiny_model, lambda process: process.terminate(), 0)


def test_sigkill_leaves_nothing(tmp_path, tiny_model):
    while_loading(tmp_path, tiny_model, lambda process: process.kill(), -signal.SIGKILL)


def test_a_log_that_nobody_reads_and_one_on_a_full_disk_stop_nothing(tmp_path, tiny_model):
    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDWR | os.O_NONBLOCK)
    os.write(pipe, bytes(1 << 20))  # The pipe takes what fits, and is then full.
    redirected = ["sh", "-c", 'exec "$@" >pipe 2>/dev/full', "sh", *command(tiny_model)]
    with os.fdopen(pipe), serving(redirected, tmp_path, **VARIABLES) as gateway:
        assert list(open_stream(gateway))[-1].choices[0].finish_reason == "length"
        assert gateway.probes() == (200, 200)
        assert gateway.total("draftgate_log_dropped_lines_total") > 0
        children = gateway.children()
        gateway.process.terminate()
        assert gateway.process.wait(120) == 0
        eventually(lambda: not leftovers(children))


def test_too_little_memory_ends_in_one_cause(tmp_path, tiny_model):
    with starting(
        command(tiny_model, "--kv-cache-memory-bytes=100000"), tmp_path, **VARIABLES
    ) as gateway:
        line = last_line(gateway, 1)
        assert re.match(
            "draftgate serve: The engine did not start.*KV cache.*--max-model-len", line
        )
        assert "Traceback" not in gateway.log


def test_a_drafter_that_fails_on_its_first_draft_is_never_ready(tmp_path, tiny_model):
    (tmp_path / "fail-on-a-draft").touch()
    with starting(command(tiny_model, "--spec-method=ngram"), tmp_path, **VARIABLES) as gateway:
        assert re.search("The warm-up failed.*no kernel verifies a draft", last_line(gateway, 1))
        assert "is ready" not in gateway.log
