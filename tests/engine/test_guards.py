"""Limits, errors and the log, on one tiny model that sees images, drafts and calls tools."""

import base64
import contextlib
import io
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from PIL import Image

from testkit.fuzz import generated
from testkit.fuzz.answers import SECRET, Answer, plain_request
from testkit.fuzz.mutations import odd_values
from tests.engine.gateway import FAULTS, PLUGINS, eventually, serving
from tests.engine.vision import write_vision_model
from tests.support import DRAFTGATE

DEPLOYMENT = """\
version: 1
model: tiny
drafter: {method: ngram, num_speculative_tokens: 60, prompt_lookup_min: 2, prompt_lookup_max: 8}
engine:
  dtype: float32
  max_num_seqs: 16
  max_num_queued_reqs: 48
  enable_auto_tool_choice: true
  tool_call_parser: hermes
  allowed_media_domains: [localhost]
server:
  max_body_bytes: 4MiB
  max_total_body_bytes: 5MiB
  max_json_numbers: 1200000
  max_n: 32
  max_prompts: 8
  client_timeout: 2
  log_format: json
"""
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
ROUTES = [COMPLETIONS, CHAT, "/v1/responses", "/v1/messages"]
JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    paths = f"{write_vision_model(folder / 'tiny')}:{PLUGINS}"
    (folder / "deployment.yaml").write_text(DEPLOYMENT)
    command = [DRAFTGATE, "serve", "--config=deployment.yaml", "--port={port}", FAULTS]
    variables = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    with serving(command, folder, PYTHONPATH=paths, **variables) as gateway:
        yield gateway


@pytest.fixture(autouse=True)
def _nothing_is_left_running_or_leaked(gateway):
    yield
    names = ("draftgate_queue_length", "vllm:num_requests_running", "vllm:num_requests_waiting")
    eventually(lambda: not any(map(gateway.total, names)))
    assert gateway.probes() == (200, 200)
    assert SECRET not in gateway.log + gateway.http.get("/metrics").text


def ask(gateway, route=COMPLETIONS, text=SECRET, **fields):
    body = json.dumps(plain_request(route, "tiny", text, 4) | fields)
    return gateway.http.post(route, content=body, headers=JSON)


def refused(response, status=400):
    """The message of an error that is well formed, short and free of the prompt."""
    wait = response.headers.get("retry-after")
    assert response.status_code == status, response.text
    assert Answer(status, response.text, retry_after=wait).fault is None
    return response.json()["error"]["message"]


def connect(gateway, data):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(120)
    connection.connect(("127.0.0.1", httpx.URL(gateway.url).port))
    connection.sendall(data)
    return connection


def raw_post(body, length=None):
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {length or len(body)}\r\n\r\n{body}".encode()


def logged(gateway, response):
    """The request's own log line. It follows the answer, and vLLM's lines about the request."""
    pattern = re.compile(f'^.*"request_id": "{response.headers["x-request-id"]}".*\n', re.MULTILINE)
    eventually(lambda: pattern.search(gateway.log))
    (line,) = pattern.findall(gateway.log)
    return json.loads(line)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_is_served_up_to_the_limit_and_no_further(gateway, chunked):
    def send(size):
        body = json.dumps(plain_request(COMPLETIONS, "tiny", "a", 1)).ljust(size).encode()
        return gateway.http.post(COMPLETIONS, content=[body] if chunked else body, headers=JSON)

    assert send(4 << 20).status_code == 200
    assert "--max-body-bytes" in refused(send((4 << 20) + 1), 413)


@pytest.mark.parametrize(
    ("route", "fields", "status", "words"),
    [
        (COMPLETIONS, {"n": 33}, 400, "--max-n"),
        (CHAT, {"n": "33"}, 400, "--max-n"),
        (COMPLETIONS, {"prompt": ["a"] * 9}, 400, "--max-prompts"),
        (COMPLETIONS, {"prompt": [[5]] * 9}, 400, "--max-prompts"),
        (f"{CHAT}/batch", {"messages": [[]] * 9}, 400, "--max-prompts"),
        (COMPLETIONS, {"prompt": ["a"] * 8, "n": 8}, 400, "64 answers"),
        (CHAT, {"a": json.loads("[" * 64 + "]" * 64)}, 400, "--max-json-depth"),
        (CHAT, {"messages": [{}] * 250_000}, 413, "--max-json-items"),
        (CHAT, {"messages": [SECRET] * 100_000}, 400, "messages.0"),
        ("/v1/responses", {"input": [{"a": SECRET}] * 50_000}, 400, "input"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"text": [SECRET]}]}]},
            400,
            "valid string",
        ),
        ("/tokenize", {"prompt": "a" * 1_000_001}, 400, "--max-prompt-chars"),
        ("/detokenize", {"tokens": [5] * 1_000_001}, 400, "--max-prompt-chars"),
        (COMPLETIONS, {"prompt": [[5] * 150_010] * 8}, 400, "--max-json-numbers"),
        (CHAT, {"chat_template_kwargs": {"tokenize": True}}, 400, "the server's to set"),
        (CHAT, {"model": "b" * 100_000}, 404, "does not exist"),
        ("/invocations", {}, 404, "Not Found"),
        ("/health", {}, 405, "Method Not Allowed"),
        # Stock vLLM answers these with a 500, or breaks the stream.
        (COMPLETIONS, {"n": 2, "echo": True, "logprobs": 0, "stream": True}, 400, "n above 1"),
        (COMPLETIONS, {"structured_outputs": {"regex": "é"}}, 400, "No output fits"),
        (COMPLETIONS, {"top_k": 2**64}, 400, "can't serialize ints"),
        (COMPLETIONS, {"structured_outputs": False}, 400, "wrong type"),
    ],
)
def test_a_request_that_cannot_be_served_gets_a_short_error(gateway, route, fields, status, words):
    assert words in refused(ask(gateway, route, **fields), status)


@pytest.mark.parametrize("route", [COMPLETIONS, "/tokenize"])
def test_a_field_of_another_route_is_ignored(gateway, route):
    assert ask(gateway, route, chat_template_kwargs=-1).status_code == 200


def test_null_means_the_default_in_a_response_request(gateway):
    assert ask(gateway, "/v1/responses", background=None).json()["background"] is False


@pytest.mark.parametrize("route", ROUTES)
def test_a_stream_that_cannot_begin_gets_a_status(gateway, route):
    assert "512" in refused(ask(gateway, route, SECRET * 50, stream=True))
    # vLLM finds this one only after it has begun the stream.
    refused(ask(gateway, route, stream=True, top_k=2**64, temperature=1))


def test_one_request_over_the_queue_is_refused_while_the_engine_is_busy(gateway):
    request = {"model": "tiny", "max_tokens": 2, "stream": True}
    before = gateway.total("draftgate_refusals_total", reason="queue")
    with gateway.fault("pause"):
        streams = [
            gateway.openai.completions.create(**request, prompt=prompt, n=n)
            for prompt, n in [(["a", "b"], 23), ("a", 1), ("a", 1)]
        ]
        assert "queue is full" in refused(ask(gateway, stream=True), 503)
        assert gateway.probes() == (200, 200)
        assert gateway.total("draftgate_queue_length") == gateway.total("draftgate_queue_limit")
    assert all(list(stream)[-1].choices[0].finish_reason for stream in streams)
    assert gateway.total("draftgate_refusals_total", reason="queue") == before + 1


def test_bodies_share_a_budget_that_small_ones_are_spared(gateway):
    def padded(size):
        return ask(gateway, stream=True, user="a" * size)

    request = {"model": "tiny", "prompt": "a", "max_tokens": 2, "stream": True}
    with gateway.fault("pause"):
        held = gateway.openai.completions.create(**request, user="a" * (3 << 20))
        assert "--max-total-body-bytes" in refused(padded(3 << 20), 503)
        # This body is refused for its declared length, before any of it is sent.
        with connect(gateway, raw_post("", length=3 << 20)) as promised:
            assert promised.recv(12) == b"HTTP/1.1 503"
        filling = gateway.openai.completions.create(**request, user="a" * ((2 << 20) - 500))
        small = gateway.openai.completions.create(**request, user="a" * 60_000)
    assert all(list(stream) for stream in (held, filling, small))
    eventually(lambda: not gateway.total("draftgate_queue_length"))
    assert padded(3 << 20).status_code == 200
    assert gateway.total("draftgate_refusals_total", reason="bodies") == 2


@pytest.mark.parametrize("end", ["finishes", "is cancelled"])
def test_a_background_response_keeps_its_slot_until_it(gateway, end):
    with gateway.fault("pause"):
        response = ask(gateway, "/v1/responses", background=True, temperature=0)
        assert response.json()["status"] == "queued"
        assert gateway.total("draftgate_queue_length") == 1
        if end == "is cancelled":
            gateway.http.post(f"/v1/responses/{response.json()['id']}/cancel").raise_for_status()
    assert logged(gateway, response).get("output_tokens", 0) == (4 if end == "finishes" else 0)


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_beam_search_is_logged_with_the_tokens_of_its_usage(gateway, route):
    response = ask(gateway, route, use_beam_search=True, n=3, temperature=0)
    usage, line = response.json()["usage"], logged(gateway, response)
    assert line["prompt_tokens"] == usage["prompt_tokens"] < 2 * len(SECRET) + 20
    assert line["output_tokens"] == usage["completion_tokens"] == 12


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_request(gateway, stream):
    request = plain_request(COMPLETIONS, "tiny", "a", 500) | {"ignore_eos": True, "stream": stream}
    before = gateway.scrape()
    with gateway.fault("slow"):  # It would run for two minutes.
        with connect(gateway, raw_post(json.dumps(request))):
            eventually(lambda: gateway.total("vllm:num_requests_running") == 1)
        eventually(lambda: gateway.total("vllm:num_requests_running") == 0)
    tokens = "vllm:generation_tokens_total"
    assert gateway.total(tokens) - before.value(tokens) < 400
    requests, left = "draftgate_requests_total", {"route": COMPLETIONS, "status": "499"}
    expected = sum(before.values(requests, **left)) + 1
    eventually(lambda: gateway.total(requests, **left) == expected)


def test_a_client_that_stops_reading_is_dropped(gateway):
    request = plain_request(COMPLETIONS, "tiny", "a", 500) | {"ignore_eos": True, "stream": True}
    # Every chunk repeats the id, so the answer is soon more than the kernel would buffer.
    request |= {"request_id": "a" * 200_000, "temperature": 2}
    before = gateway.total("draftgate_requests_total", status="499")
    with connect(gateway, raw_post(json.dumps(request))):
        eventually(lambda: gateway.total("draftgate_requests_total", status="499") > before)


def test_a_client_that_is_slow_or_speaks_no_http_is_sent_away(gateway):
    expected = {
        raw_post("{", length=9): b"HTTP/1.1 408",
        raw_post("{}")[:30]: b"HTTP/1.1 408",
        b"hello\r\n\r\n": b"HTTP/1.1 400",
        b"": b"",
    }
    with contextlib.ExitStack() as stack:
        connections = {data: stack.enter_context(connect(gateway, data)) for data in expected}
        for data, connection in connections.items():
            answer = connection.makefile("rb").read()  # This returns once the server closes.
            assert answer[:12] == expected[data]
            assert not answer or json.loads(answer.partition(b"\r\n\r\n")[2])["error"]["message"]


def test_headers_without_end_are_cut_off(gateway):
    with (
        connect(gateway, b"GET /health HTTP/1.1\r\na: ") as connection,
        pytest.raises(ConnectionError),
    ):
        connection.sendall(b"a" * (32 << 20))


@pytest.fixture
def image_host():
    """A server of the test's own, which notes what is fetched from it."""
    image = io.BytesIO()
    Image.new("RGB", (8, 8)).save(image, "PNG")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host.fetched.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", f"http://127.0.0.1:{host.server_port}/elsewhere")
            self.end_headers()
            self.wfile.write(host.image)

    with HTTPServer(("127.0.0.1", 0), Handler) as host:
        host.fetched, host.image = [], image.getvalue()
        threading.Thread(target=host.serve_forever).start()
        yield host
        host.shutdown()


def test_only_what_the_operator_allows_is_fetched_or_read(gateway, image_host, tmp_path):
    def show(url):
        content = [{"type": "image_url", "image_url": {"url": url}}]
        return ask(gateway, CHAT, messages=[{"role": "user", "content": content}])

    port = image_host.server_port
    (tmp_path / "a.png").write_bytes(image_host.image)
    assert show(f"data:image/png;base64,{base64.b64encode(image_host.image).decode()}").is_success
    assert show(f"http://localhost:{port}/allowed").is_success
    assert "allowed domains" in refused(show(f"http://127.0.0.1:{port}/forbidden"))
    assert show(f"http://localhost:{port}/moved").status_code in (200, 400, 422)
    assert "--allowed-local-media-path" in refused(show((tmp_path / "a.png").as_uri()))
    refused(show("data:image/png;base64,AAAA"))
    schema = {"$ref": f"http://127.0.0.1:{port}/schema"}
    assert ask(gateway, structured_outputs={"json": schema}).status_code < 500
    assert "trust" in refused(ask(gateway, CHAT, chat_template=str(tmp_path / "a.png")))
    assert image_host.fetched == ["/allowed", "/moved"]


def test_a_whole_tool_call_in_one_step_is_the_same_streamed(gateway):
    call = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
    request = plain_request(CHAT, "tiny", f"assistant:{call}", 99) | {"temperature": 0}
    request["tools"] = [{"type": "function", "function": {"name": "f"}}]
    request["extra_body"] = {"structured_outputs": {"choice": [call]}}
    whole = gateway.openai.chat.completions.with_raw_response.create(**request)
    assert logged(gateway, whole)["tokens_per_step"] >= len(call) - 1
    chunks = list(gateway.openai.chat.completions.create(**request, stream=True))
    parts = [one.function for chunk in chunks for one in chunk.choices[0].delta.tool_calls or ()]
    function = whole.parse().choices[0].message.tool_calls[0].function
    streamed = [
        "".join(getattr(part, name) or "" for part in parts) for name in ("name", "arguments")
    ]
    assert streamed == [function.name, function.arguments] == ["f", '{"a": 1}']
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


def test_an_error_event_is_a_failure_in_the_metrics_and_the_log(gateway):
    before = gateway.total("draftgate_requests_total", route=COMPLETIONS, status="400")
    response = ask(gateway, stream=True, structured_outputs={"regex": "abé"}, request_id="\nforged")
    eventually(lambda: " forged" in gateway.log)
    assert "] forged" not in gateway.log
    assert response.status_code == 200
    assert response.text.endswith('"code":400}}\n\ndata: [DONE]\n\n')
    assert logged(gateway, response)["status"] == 400
    assert gateway.total("draftgate_requests_total", route=COMPLETIONS, status="400") == before + 1


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_each_request_has_one_line_with_its_tokens(gateway, route, stream):
    response = ask(gateway, route, stream=stream, temperature=0)
    line = logged(gateway, response)
    prompt = SECRET if route == COMPLETIONS else f"user: {SECRET}\nassistant:"
    assert (line["route"], line["status"]) == (route, 200)
    assert (line["prompt_tokens"], line["output_tokens"]) == (len(prompt), 4)
    assert "speculative_decoding" not in response.text  # Only the log gets these figures.


@pytest.mark.parametrize(
    ("send", "count"),
    [(generated.mixed_batches, 200), (generated.from_openapi, 64), (odd_values, 500)],
)
def test_generated_requests_find_no_fault(gateway, send, count):
    tally = send(gateway.url, "tiny", count, seed=0)
    assert tally.faults == []
    assert min(tally.statuses[200], tally.statuses[400]) > count / 10
