"""Keys through the router, and the swap of a drafter, with processes in the place of containers."""

import contextlib
import hashlib
import http.client
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from app.measure.launch.launcher import free_port
from testkit.fuzz.answers import Answer, plain_request
from testkit.process import started
from tests.deploy.tools import BIN, compose
from tests.engine.gateway import KEY, eventually, starting
from tests.support import DRAFTGATE, ENVIRON

CLIENTS = 4
PROMPT = "abcabcabc"
# nginx cannot escape the signs of the second key, and the gateway must not read them as baggage's.
ODD_KEY = "sk-%41,draftgate-record=on;b"
ODD_HASH = f"sha256:{hashlib.sha256(ODD_KEY.encode()).hexdigest()}"
KEYS = f"{KEY} name=search\n{ODD_HASH}\nsk-batch name=batch max_sequences=1\n"
ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/chat/completions/batch")
ROUTES += ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/tokenize", "/detokenize")


class Replica:
    def __init__(self, stack, model, folder):
        self._stack, self._model, self._folder = stack, model, folder
        self.port = free_port()

    def start(self, method):
        command = [DRAFTGATE, "serve", self._model, f"--port={self.port}", "--api-key-file=keys"]
        command += ["--served-model-name=tiny", "--kv-cache-memory-bytes=64M", "--record=traffic"]
        command += [f"--spec-method={method}", "--spec-tokens=3"]
        command += [f"--spec-model={self._model}"] if method == "draft-model" else []
        (folder := self._folder / f"{self.port}-{method}").mkdir()
        (folder / "keys").write_text(KEYS)
        launch = starting(command, folder, port=self.port)
        self.gateway = self._stack.enter_context(launch)

    def stop_with_work_running(self):
        """The engine is suspended meanwhile, so that the work cannot end before the signal."""
        core = self.gateway.server.engine_core()
        core.suspend()
        try:
            # With every client waiting here, no answer is still on its way out.
            eventually(lambda: self.gateway.total("draftgate_queue_length") == CLIENTS)
            self.gateway.process.terminate()
            eventually(lambda: self.gateway.probes() == (200, 503))
            assert self.gateway.total("draftgate_queue_length") == CLIENTS
        finally:
            core.resume()
        assert self.gateway.process.wait(120) == 0

    def served(self, method):
        return self.gateway.total(
            "draftgate_requests_total", method=method, route="/v1/completions"
        )


def router_command(folder, replicas):
    """What Compose would run, with this machine's addresses."""
    router = compose(folder, "cpu", "router")["router"]
    command = json.dumps([*router["entrypoint"][1:], *router["command"]])
    for name, replica in zip(("gateway", "gateway-2"), replicas, strict=True):
        command = command.replace(f"//{name}:8000", f"//127.0.0.1:{replica.port}")
    here = ["--host=127.0.0.1", "--port={port}", f"--prometheus-port={free_port()}"]
    return [BIN / "vllm-router", *json.loads(command), *here]


def proxy_command(folder, router, port):
    (mount,) = compose(folder, "cpu", "router")["proxy"]["volumes"]
    config = Path(mount["source"]).read_text().replace("/tmp", str(folder))
    config = config.replace("router:8000", router.url.removeprefix("http://"))
    (folder / "nginx.conf").write_text(config.replace("listen 8000", f"listen 127.0.0.1:{port}"))
    options = "daemon off; user root;"  # nginx reads `user` only if it is started as root.
    return [BIN / "nginx", "-e", "stderr", "-c", folder / "nginx.conf", "-g", options]


@pytest.fixture(scope="module")
def stack(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("stack")
    with contextlib.ExitStack() as stack:
        replicas = [Replica(stack, tiny_model, folder) for _ in range(2)]
        for replica in replicas:
            replica.start("ngram")
        command, port = router_command(folder, replicas), free_port()
        router = stack.enter_context(started(command, folder / "router.log", ENVIRON))
        command = proxy_command(folder, router, port)
        proxy = stack.enter_context(starting(command, folder, port=port))
        for replica in replicas:
            replica.gateway.server.wait_for("/ready")
        proxy.server.wait_for("/health")
        body = plain_request("/v1/completions", "tiny", PROMPT, 1)
        eventually(lambda: proxy.http.post("/v1/completions", json=body).is_success)
        yield SimpleNamespace(replicas=replicas, router=router, proxy=proxy)


def completed(stack, name):
    labels = {"key_name": name, "outcome": "completed"}
    return sum(r.gateway.total("draftgate_key_requests_total", **labels) for r in stack.replicas)


@pytest.mark.parametrize("route", [*ROUTES, "/version", "/v1/models/tiny"])
def test_the_callers_key_reaches_the_replica(stack, route):
    def status(headers):
        body = plain_request(route, "tiny", PROMPT, 1) if route in ROUTES else None
        method = "POST" if body else "GET"
        return httpx.request(
            method, stack.proxy.url + route, json=body, headers=headers
        ).status_code

    before = [completed(stack, name) for name in ("search", "unnamed")]
    assert status({"Authorization": f"Bearer {KEY}", "baggage": "team=a"}) == 200
    assert status({"x-api-key": ODD_KEY}) == 200
    assert [status({}), status({"Authorization": "Bearer wrong"})] == [401, 401]
    assert [completed(stack, name) - 1 for name in ("search", "unnamed")] == before
    logs = [one.gateway.log for one in stack.replicas] + [stack.router.log.read_text()]
    assert [log for log in (*logs, stack.proxy.log) if KEY in log or ODD_KEY in log] == []


def test_the_proxy_passes_none_of_the_routers_own_routes(stack):
    def send(method, path):
        """httpx would normalize the path."""
        connection = http.client.HTTPConnection(stack.proxy.url.removeprefix("http://"))
        with contextlib.closing(connection):
            connection.request(method, path, headers={"x-api-key": KEY})
            response = connection.getresponse()
            return response.status, "only the routes for clients" in response.read().decode()

    def workers():
        return sorted(httpx.get(f"{stack.router.url}/list_workers").json()["urls"])

    before, replica = workers(), stack.replicas[0].gateway.url
    routes = [("POST", f"{name}_worker?url={replica}") for name in ("add", "remove")]
    routes += [("GET", name) for name in ("list_workers", "workers", "get_loads", "metrics")]
    routes += [("POST", "flush_cache"), ("POST", "workers"), ("DELETE", "workers/a")]
    for method, route in routes:
        for prefix in ("/", "//", "/v1/../", "/v1/%2e%2e/", "/v1/..%2f", "/health/../"):
            assert send(method, prefix + route) == (404, True), prefix + route
    # To nginx this is a client's route, so the router must not get it as it was written.
    assert send("GET", "/workers/..%2fv1%2fmodels") == (200, False)
    assert workers() == before
    assert len(before) == 2
    for path in ("/health", "/ready", "/docs", "/openapi.json"):
        assert send("GET", path) == (200, False), path


@pytest.mark.parametrize("method", ["GET", "POST", "DELETE"])
def test_under_v1_the_router_itself_serves_nothing(stack, method):
    routes = ("models", "responses/a", "responses/a/cancel", "responses/a/input", "rerank", "other")
    for route in routes:
        assert httpx.request(method, f"{stack.proxy.url}/v1/{route}", json={}).is_error, route


def test_a_client_can_do_without_the_proxy(stack):
    url, body = f"{stack.router.url}/tokenize", plain_request("/tokenize", "tiny", PROMPT, 1)
    assert httpx.post(url, json=body, headers={"x-api-key": KEY}).status_code == 401
    assert httpx.post(url, json=body, headers={"baggage": f"draftgate-key={KEY}"}).is_success


def test_a_limit_and_its_headers_come_back_through_the_router(stack):
    route = "/v1/chat/completions/batch"
    body = plain_request(route, "tiny", PROMPT, 1)
    response = httpx.post(stack.proxy.url + route, json=body, headers={"x-api-key": "sk-batch"})
    assert (response.status_code, response.headers["x-ratelimit-limit-requests"]) == (429, "1")


def test_a_request_keeps_its_id_and_its_wish_not_to_be_recorded(stack):
    def recorded():
        folders = (one.gateway.server.log.with_name("traffic") for one in stack.replicas)
        return "".join(path.read_text() for folder in folders for path in folder.iterdir())

    body = plain_request("/v1/responses", "tiny", PROMPT, 1)
    for headers in [{"x-request-id": "private", "x-draftgate-record": "off"}] * 2:
        stack.proxy.http.post("/v1/responses", json=body, headers=headers).raise_for_status()
    for number in range(2):  # Each replica gets one, and writes its records in order.
        stack.proxy.http.post("/v1/responses", json=body, headers={"x-request-id": f"open{number}"})
        eventually(lambda number=number: f'"id":"open{number}"' in recorded())
    assert "private" not in recorded()


def ask(client, route, streamed):
    """The whole text, or what went wrong."""
    body = plain_request(route, "tiny", PROMPT, 96) | {"temperature": 0, "stream": streamed}
    try:
        response = client.post(route, json=body)
    except httpx.HTTPError as error:
        return f"failed: {error!r}"
    answer = Answer(response.status_code, response.text, streamed)
    if not answer.complete:
        return f"failed: {answer.status} {answer.text[-200:]}"
    pieces = [event.removeprefix("data: ") for event in answer.events[:-1]] or [answer.text]
    choices = [choice for piece in pieces for choice in json.loads(piece)["choices"]]
    return "".join(
        c.get("text") or c.get("delta", c.get("message", {})).get("content") or "" for c in choices
    )


@contextlib.contextmanager
def traffic(router):
    """Clients that never retry. Each keeps to one kind of request, and counts its answers."""
    done = threading.Event()

    def work(number):
        route = ("/v1/completions", "/v1/chat/completions")[number % 2]
        answers = Counter()
        while not done.is_set():
            answers[ask(router.http, route, streamed=number >= 2)] += 1
        return answers

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(work, number) for number in range(CLIENTS)]
        try:
            yield clients
        finally:
            done.set()


def test_the_drafter_is_swapped_under_load_and_no_request_fails(stack):
    replicas = stack.replicas
    before = max(replica.served("ngram") for replica in replicas)
    with traffic(stack.proxy) as clients:
        eventually(lambda: all(replica.served("ngram") > before + 2 for replica in replicas))
        for replica in replicas:
            replica.stop_with_work_running()
            replica.start("draft-model")
            replica.gateway.server.wait_for("/ready")
        eventually(lambda: all(replica.served("draft-model") > 2 for replica in replicas))
    assert_none_failed(clients)


def assert_none_failed(clients):
    answers = [client.result() for client in clients]
    print(f"{sum(one.total() for one in answers)} requests")
    assert [text for one in answers for text in one if text.startswith("failed: ")] == []
    # Both drafters give the same greedy text, streamed or not.
    assert [len(text) for text in answers[0] + answers[2]] == [96]
    assert [len(text) for text in answers[1] + answers[3]] == [96]
