"""Our routes and middleware, around a stand-in for the faults that an engine rarely has."""

import json
import shlex
import socket

import pytest
from fastapi.responses import StreamingResponse
from prometheus_client import CollectorRegistry
from starlette.testclient import TestClient

from app.asgi import error_body
from app.config import load_deployment
from app.config.deployment import Server
from app.engine.config.http import FrontEnd
from app.errors import RequestError
from app.keys.access import Access
from app.keys.ring import KeyRing
from app.metrics import Metrics
from app.server.admission import AdmissionQueue
from app.server.app import create_app
from app.server.banner import banner, exposure_warning
from tests.support import Scrape


class Backend:
    failed = False
    speculation = swapper = None
    registry = CollectorRegistry()

    def __init__(self, **options):
        self.front_end = FrontEnd(max_headers=20, **options)

    def attach(self, app):
        app.get("/v1/share/{divisor}")(lambda divisor: 1 / int(divisor))

        @app.get("/v1/stream")
        def stream():
            events = (f"data: {1 // number}\n\n" for number in (1, 0))
            return StreamingResponse(events, media_type="text/event-stream")

    def explain(self, error):
        return error if isinstance(error, RequestError) else RequestError(500, "It failed.")

    def hidden_cause(self, ctx):
        return RequestError(500, "It failed.")


def connect(backend=None, keys=(), admin_key=None, **settings):
    queue = AdmissionQueue(8)
    queue.phase = "ready"
    metrics = Metrics("m", "none", 0, 60)
    ring = keys if isinstance(keys, KeyRing) else KeyRing(keys, admin_key)
    server = Server(**settings)
    app = create_app(backend or Backend(), queue, metrics, server, Access(server, ring, admin_key))
    client = TestClient(app)
    client.queue, client.metrics = queue, metrics
    return client


@pytest.mark.parametrize(
    ("phase", "failed", "statuses"),
    [
        ("starting", False, [200, 503, 503]),
        ("ready", False, [200, 200, 200]),
        ("stopping", False, [200, 503, 503]),
        ("ready", True, [503, 503, 503]),
    ],
)
def test_the_probes_and_the_routes_follow_the_life_cycle(phase, failed, statuses):
    backend = Backend()
    client = connect(backend)
    client.queue.phase, backend.failed = phase, failed
    assert [client.get(p).status_code for p in ("/health", "/ready", "/v1/share/1")] == statuses
    assert Scrape(client.get("/metrics").text).value("draftgate_ready") == (statuses[1] == 200)


def test_requests_are_counted_and_logged_by_route_never_by_path(capsys):
    client = connect(keys=["k"])
    for path in ("/v1/share/1?secret", "/v1/share/2", "/v1/share/0", "/secret-1", "/secret-2"):
        client.get(path, headers={"x-api-key": "k"})
    client.request("SECRET", "/v1/share/3")
    seen = Scrape(client.get("/metrics").text)
    counted = [sample for sample in seen.samples if sample.name == "draftgate_requests_total"]
    assert {(s.labels["route"], s.labels["status"]): s.value for s in counted} == {
        ("/v1/share/{divisor}", "200"): 2,
        ("/v1/share/{divisor}", "500"): 1,
        ("/v1/share/{divisor}", "401"): 1,
        ("other", "404"): 2,
    }
    assert seen.value("draftgate_requests_in_flight") == 1
    assert seen.value("draftgate_refusals_total", reason="key") == 1
    log = capsys.readouterr().out
    assert len(log.splitlines()) == 7
    assert "secret" not in log.lower()


def test_a_stream_that_breaks_ends_in_an_error_event_and_counts_as_a_failure():
    client = connect()
    first, error, done = client.get("/v1/stream").text.strip().split("\n\n")
    assert (first, done) == ("data: 1", "data: [DONE]")
    assert json.loads(error.removeprefix("data:"))["error"]["code"] == 500
    seen = Scrape(client.get("/metrics").text)
    assert seen.value("draftgate_requests_total", route="/v1/stream", status="500") == 1


@pytest.mark.parametrize(
    ("given", "kept"),
    [("trace-1.a_B", True), ("a status=200", False), ("=cmd()", False), ("a" * 257, False)],
)
def test_a_request_id_is_the_clients_only_if_it_is_plain(capsys, given, kept):
    response = connect(log_format="JSON").get("/health", headers={"x-request-id": given})
    assert json.loads(capsys.readouterr().out)["request_id"] == response.headers["x-request-id"]
    assert (response.headers["x-request-id"] == given) == kept


@pytest.mark.parametrize(
    ("options", "lines"),
    [({}, 2), ({"log_requests": False}, 0), ({"unlogged_routes": {"/health"}}, 1)],
)
def test_the_access_log_flags_of_vllm_hold_for_our_line(capsys, options, lines):
    client = connect(Backend(**options))
    assert all(client.get(path).is_success for path in ("/health", "/ready"))
    assert len(capsys.readouterr().out.splitlines()) == lines


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Bad. [type=string_type, input_value=['secret'], input_type=list]\n see", "Bad."),
        ("Bad. (parameter=prompt, value=secret)", "Bad. (parameter=prompt)"),
        ("Bad. (value=secret)", "Bad."),
        ("Bad. (parameter=top_p, value=-1.5)", "Bad. (parameter=top_p, value=-1.5)"),
        ("a" * 9999 + ".", "a" * 397 + "..." + "a" * 99 + "."),
        ("\ud800", "\ud800"),
    ],
    ids=range(6),
)
def test_an_error_is_short_and_quotes_no_text(message, shown):
    assert json.loads(error_body(RequestError(400, message)))["error"]["message"] == shown


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer one"}, 200),
        ({"Authorization": "bearer twö".encode()}, 200),
        ({"x-api-key": "one"}, 200),
        ({"Authorization": "Bearer on"}, 401),
        ({"Authorization": "Basic one"}, 401),
        ({}, 401),
    ],
)
def test_any_one_of_the_keys_opens_a_route(headers, status):
    assert connect(keys=["one", "twö"]).get("/v1/share/1", headers=headers).status_code == status


@pytest.mark.parametrize("prefix", ["", "/llm"])
@pytest.mark.parametrize(("closed", "metrics"), [(False, 200), (True, 401)])
def test_the_open_routes_stay_open_behind_a_proxy(prefix, closed, metrics):
    client = connect(Backend(app_options={"root_path": "/llm"}), ["k"], close_metrics=closed)
    paths = ("/health", "/ready", "/metrics", "/v1/share/1", "/docs")
    assert [client.get(prefix + p).status_code for p in paths] == [200, 200, metrics, 401, 401]


def test_too_many_headers_are_refused():
    response = connect().get("/health", headers={f"x-{n}": "1" for n in range(21)})
    assert response.status_code == 431
    assert "more than 20 headers" in response.json()["error"]["message"]


def test_json_in_utf_16_is_refused_because_its_depth_is_not_measured():
    response = connect().post("/v1/share/1", content="{}".encode("utf-16"))
    assert (response.status_code, "UTF-8" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("host", "has_keys", "warned"),
    [("127.0.0.1", False, False), ("0.0.0.0", True, False), ("0.0.0.0", False, True)],
)
def test_listening_beyond_loopback_with_no_key_gets_a_warning(host, has_keys, warned):
    with socket.socket() as bound:
        bound.bind((host, 0))
        assert ("NO API KEY" in (exposure_warning(bound, has_keys) or "")) == warned


def test_a_model_name_stays_text_in_the_curl_line():
    model = 'it\'s $(a) `model`; "x"'
    with socket.create_server(("127.0.0.1", 0)) as listener:
        text = banner(
            listener, tls=False, has_keys=False, model=model, drafter="none", graphs="none"
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    words = shlex.split(text.partition("Try:")[2])
    assert words[:2] == ["curl", f"{url}/v1/chat/completions"]
    assert json.loads(words[-1])["model"] == model


@pytest.mark.parametrize(
    ("address", "keys", "key", "shown"),
    [
        ("127.0.0.1", [], "", True),
        ("10.0.0.5", [], "", False),
        ("::1", ["k"], "k", True),
        ("::1", ["k"], "x", False),
        ("10.0.0.5", ["k"], "k", False),
    ],
)
def test_only_a_caller_on_this_machine_is_shown_how_it_was_started(address, keys, key, shown):
    client = connect(keys=keys)
    client.metrics.export_deployment(load_deployment(["/models/private"], {}), bool(keys), True, 1)

    async def from_address(scope, receive, send):  # The oldest TestClient takes no address.
        await client.app(scope | {"client": (address, 1)}, receive, send)

    answer = TestClient(from_address).get("/metrics", headers={"x-api-key": key})
    assert ("/models/private" in answer.text) == shown
