"""Our routes and middleware, around a stand-in for the faults that an engine rarely has."""

import json
import shlex
import socket
from dataclasses import dataclass

import pytest
from prometheus_client import CollectorRegistry
from starlette.testclient import TestClient

from app.api.app import create_app
from app.api.banner import banner
from app.metrics import Metrics
from tests.support import Scrape


@dataclass
class Backend:
    api_keys: tuple = ()
    root_path: str = ""
    alive = True
    max_headers = 20
    registry = CollectorRegistry()

    def app_options(self):
        return {"root_path": self.root_path}

    def attach(self, app):
        app.get("/v1/share/{divisor}")(lambda divisor: 1 / int(divisor))


def connect(backend):
    app = create_app(backend, Metrics("m", "none", 0, 60))
    return TestClient(app, raise_server_exceptions=False)


def test_health_and_readiness_follow_the_engine_and_the_shutdown():
    backend = Backend()
    client = connect(backend)

    def statuses():
        return client.get("/health").status_code, client.get("/ready").status_code

    assert statuses() == (200, 200)
    client.app.state.stopping = True
    assert statuses() == (200, 503)
    client.app.state.stopping = backend.alive = False
    assert statuses() == (503, 503)


def test_requests_are_counted_by_route_and_status_never_by_path():
    client = connect(Backend(api_keys=("k",)))
    for path in ("/v1/share/1", "/v1/share/2", "/v1/share/0", "/secret-1", "/secret-2"):
        client.get(path, headers={"x-api-key": "k"})
    client.get("/v1/share/3")
    seen = Scrape(client.get("/metrics").text)
    counted = [sample for sample in seen.samples if sample.name == "draftgate_requests_total"]
    assert {(s.labels["route"], s.labels["status"]): s.value for s in counted} == {
        ("/v1/share/{divisor}", "200"): 2,
        ("/v1/share/{divisor}", "500"): 1,
        ("/v1/share/{divisor}", "401"): 1,
        ("other", "404"): 2,
    }
    assert seen.value("draftgate_requests_in_flight") == 1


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
    client = connect(Backend(api_keys=("one", "twö")))
    assert client.get("/v1/share/1", headers=headers).status_code == status


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_the_open_routes_stay_open_behind_a_proxy(prefix):
    client = connect(Backend(api_keys=("k",), root_path="/llm"))
    paths = ("/health", "/ready", "/metrics", "/v1/share/1", "/docs")
    assert [client.get(prefix + path).status_code for path in paths] == [200, 200, 200, 401, 401]


def test_too_many_headers_are_refused():
    response = connect(Backend()).get("/health", headers={f"x-{n}": "1" for n in range(21)})
    assert response.status_code == 431
    assert "more than 20 headers" in response.json()["error"]["message"]


def test_a_model_name_stays_text_in_the_curl_line():
    model = 'it\'s $(a) `model`; "x"'
    with socket.create_server(("127.0.0.1", 0)) as listener:
        text = banner(listener, tls=False, keyed=False, model=model, drafter="none")
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    words = shlex.split(text.partition("Try:")[2])
    assert words[:2] == ["curl", f"{url}/v1/chat/completions"]
    assert json.loads(words[-1])["model"] == model
