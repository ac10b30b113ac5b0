"""The swap that docs/deployment.md describes, with processes in the place of containers."""

import contextlib
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx

from app.lab.launch.launcher import free_port
from testkit.fuzz.answers import Answer, plain_request
from testkit.process import started
from tests.deploy.tools import BIN, compose
from tests.engine.gateway import KEY, Gateway, eventually, starting
from tests.support import DRAFTGATE, ENVIRON

CLIENTS = 4
PROMPT = "abcabcabc"


class Replica:
    def __init__(self, stack, model, folder):
        self._stack, self._model, self._folder = stack, model, folder
        self.port = free_port()

    def start(self, method):
        command = [DRAFTGATE, "serve", self._model, f"--port={self.port}", f"--api-key={KEY}"]
        command += ["--served-model-name=tiny", "--kv-cache-memory-bytes=64M"]
        command += [f"--spec-method={method}", "--spec-tokens=3"]
        command += [f"--spec-model={self._model}"] if method == "draft-model" else []
        (folder := self._folder / f"{self.port}-{method}").mkdir()
        launch = starting(command, folder, port=self.port)
        self.gateway = self._stack.enter_context(launch)

    def stop_with_work_running(self):
        eventually(lambda: self.gateway.total("draftgate_queue_length"))
        self.gateway.process.terminate()
        assert self.gateway.process.wait(120) == 0

    def served(self, method):
        return self.gateway.total(
            "draftgate_requests_total", method=method, route="/v1/completions"
        )


def router_command(folder, replicas):
    """What Compose would run, with this machine's addresses."""
    command = json.dumps(compose(folder, "cpu", "router")["router"]["command"])
    for name, replica in zip(("gateway", "gateway-2"), replicas, strict=True):
        command = command.replace(f"//{name}:8000", f"//127.0.0.1:{replica.port}")
    here = ["--host=127.0.0.1", "--port={port}", f"--prometheus-port={free_port()}"]
    return [BIN / "vllm-router", *json.loads(command), *here]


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


def test_the_drafter_is_swapped_under_load_and_no_request_fails(tmp_path, tiny_model):
    with contextlib.ExitStack() as stack:
        replicas = [Replica(stack, tiny_model, tmp_path) for _ in range(2)]
        for replica in replicas:
            replica.start("ngram")
        command = router_command(tmp_path, replicas)
        router = Gateway(stack.enter_context(started(command, tmp_path / "router.log", ENVIRON)))
        stack.callback(router.http.close)
        for replica in replicas:
            replica.gateway.server.wait_for("/ready")
        router.server.wait_for("/health")
        body = plain_request("/v1/completions", "tiny", PROMPT, 1)
        eventually(lambda: router.http.post("/v1/completions", json=body).is_success)
        assert httpx.post(f"{router.url}/v1/completions", json=body).status_code == 401
        # A limit that the manual states: the router drops the key on the other routes.
        assert router.http.post("/tokenize", json=body).status_code == 401

        with traffic(router) as clients:
            eventually(lambda: all(replica.served("ngram") > 2 for replica in replicas))
            for replica in replicas:
                replica.stop_with_work_running()
                replica.start("draft-model")
                replica.gateway.server.wait_for("/ready")
            eventually(lambda: all(replica.served("draft-model") > 2 for replica in replicas))

    answers = [client.result() for client in clients]
    print(f"{sum(one.total() for one in answers)} requests")
    assert [text for one in answers for text in one if text.startswith("failed: ")] == []
    # The same greedy text from either drafter, streamed or not.
    assert [len(text) for text in answers[0] + answers[2]] == [96]
    assert [len(text) for text in answers[1] + answers[3]] == [96]
