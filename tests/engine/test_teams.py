"""What one team can learn of another: nothing. A tiny model that sees images drafts by `suffix`."""

import base64
import io
import json
import random
import string
from importlib.util import find_spec

import pytest
from PIL import Image

from drafters.releases import installed_release
from testkit.fuzz.answers import plain_request
from tests.engine.gateway import KEY, PLUGINS, eventually, serving
from tests.engine.test_guards import CHAT, COMPLETIONS, ROUTES, logged
from tests.engine.vision import write_vision_model
from tests.support import DRAFTGATE

KEYS = f"{KEY}\nsk-a name=a\nsk-a2 name=a\nsk-b name=b\nsk-nameless\nsk-nameless2\n"
HAS_SUFFIX = not installed_release().suffix_needs_arctic or find_spec("arctic_inference")
RESPONSES, BATCH = "/v1/responses", f"{CHAT}/batch"
_random = random.Random(0)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    paths = f"{write_vision_model(folder / 'tiny')}:{PLUGINS}"
    (folder / "keys").write_text(KEYS)
    command = [DRAFTGATE, "serve", "tiny", "--port={port}", "--api-key-file=keys"]
    command += ["--dtype=float32", "--max-num-seqs=4", "--log-format=json"]
    command += ["--worker-extension-cls=quoting.Extension"]
    if HAS_SUFFIX:
        command += ["--spec-method=suffix", "--spec-tokens=4", "--spec-lookup=off"]
    variables = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    with serving(command, folder, PYTHONPATH=paths, **variables) as gateway:
        yield gateway


def send(gateway, key, method, path, **options):
    return gateway.http.request(
        method, path, headers={"authorization": f"Bearer sk-{key}"}, **options
    )


def ask(gateway, key, route=COMPLETIONS, text="abc", length=2, **fields):
    body = plain_request(route, "tiny", text, length) | {"temperature": 0} | fields
    if route == BATCH:  # A second copy of the prompt would hit the first.
        del body["messages"][1:]
    return send(gateway, key, "POST", route, json=body)


def new_text(length):
    return "".join(_random.choices(string.ascii_lowercase, k=length))


def hits(gateway, *args, **fields):
    """Of the prefix cache. A response can arrive before its step is counted."""
    names = ("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total")
    found, asked = map(gateway.total, names)
    ask(gateway, *args, **fields).raise_for_status()
    eventually(lambda: gateway.total(names[1]) > asked)
    return gateway.total(names[0]) - found


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        *[(route, {}) for route in (*ROUTES, BATCH)],
        (CHAT, {"stream": True}),
        (COMPLETIONS, {"use_beam_search": True, "max_tokens": 1}),
    ],
)
def test_a_prompt_is_cached_for_its_team_and_salt_alone(gateway, route, fields):
    text = new_text(150)

    def hit(key, **salt):
        return hits(gateway, key, route, text, **fields, **salt) > 0

    assert [hit(key) for key in ("a", "b", "a2", "b")] == [False, False, True, True]
    salted = [hit(key, cache_salt="s") for key in ("a", "b", "a2")]
    assert salted == [False, False, True]


def test_a_key_with_no_name_is_a_team_of_its_own(gateway):
    text = new_text(150)
    keys = ("nameless", "nameless2", "nameless")
    assert [hits(gateway, key, text=text) > 0 for key in keys] == [False, False, True]


@pytest.mark.skipif(not HAS_SUFFIX, reason="arctic-inference is not installed; see `make suffix`")
def test_suffix_drafts_only_from_answers_of_the_same_team_and_salt(gateway):
    def answer(key, **salt):
        fields = {"temperature": 0, "ignore_eos": True, "repetition_penalty": 2, **salt}
        response = ask(gateway, key, text="a poem", length=24, **fields).raise_for_status()
        ask(gateway, key, length=1, cache_salt="next")  # V2 stores an answer in the next step.
        return response.json()["choices"][0]["text"], logged(gateway, response)["tokens_per_step"]

    text, alone = first = answer("a", cache_salt="poems")
    again = answer("a2", cache_salt="poems")
    assert again[0] == text
    assert again[1] > 2 * alone
    assert answer("b", cache_salt="poems") == answer("a", cache_salt="other") == first


def show(gateway, key, colour=None, **uuid):
    """The first token's logprob, which tells which image the model saw."""
    part = {"type": "image_url", "image_url": None, **uuid}
    if colour:
        image = io.BytesIO()
        Image.new("RGB", (8, 8), colour).save(image, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
        part["image_url"] = {"url": url}
    response = ask(
        gateway, key, CHAT, messages=[{"role": "user", "content": [part]}], logprobs=True
    )
    if not response.is_success:
        return response.status_code
    return response.json()["choices"][0]["logprobs"]["content"][0]["logprob"]


def test_an_image_is_cached_under_its_uuid_for_its_team_alone(gateway):
    red, blue = show(gateway, "a", "red", uuid="scan"), show(gateway, "b", "blue")
    assert red != blue
    assert show(gateway, "a2", uuid="scan") == red
    assert show(gateway, "b", uuid="scan") == 400
    assert show(gateway, "b", "blue", uuid="scan") == blue
    assert show(gateway, "a", uuid="scan") == red


def test_an_image_is_cached_by_its_content_for_its_team_alone(gateway):
    def hit(key):
        names = ("vllm:mm_cache_hits_total", "vllm:mm_cache_queries_total")
        found, asked = map(gateway.total, names)
        show(gateway, key, "green")
        eventually(lambda: gateway.total(names[1]) > asked)
        return gateway.total(names[0]) > found

    assert [hit(key) for key in ("a", "b", "a2")] == [False, False, True]


def stored(gateway, key, name):
    return send(gateway, key, "GET", f"{RESPONSES}/{name}")


def events(response):
    lines = response.raise_for_status().text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ")]


def replayed(gateway, key, name, **query):
    return events(
        send(gateway, key, "GET", f"{RESPONSES}/{name}", params={"stream": True, **query})
    )


def test_a_stored_response_is_its_teams_alone(gateway):
    name = events(ask(gateway, "a", RESPONSES, background=True, stream=True))[0]["response"]["id"]
    for key, status in (("a2", 200), ("b", 404), ("nameless", 404)):
        assert stored(gateway, key, name).status_code == status
        assert stored(gateway, key, f"{name}?stream=true").status_code == status
        assert ask(gateway, key, RESPONSES, previous_response_id=name).status_code == status


def test_choosing_another_teams_id_neither_replaces_nor_cancels_its_response(gateway):
    def length_after(key):
        return ask(gateway, key, RESPONSES, previous_response_id="same").json()["usage"][
            "input_tokens"
        ]

    def cancel(key):
        return send(gateway, key, "POST", f"{RESPONSES}/same/cancel")

    with gateway.fault("pause"):
        ask(gateway, "a", RESPONSES, new_text(100), background=True, request_id="same")
        assert cancel("b").status_code == 404
        ask(gateway, "b", RESPONSES, background=True, request_id="same")
        assert cancel("b").json()["status"] == "cancelled"
    eventually(lambda: stored(gateway, "a", "same").json()["status"] != "queued")
    assert stored(gateway, "a", "same").json()["usage"]["input_tokens"] > 100
    assert length_after("b") < 100 < length_after("a")


REFUSED = {"logit_bias": {"99999": 1}}
UNSATISFIABLE = {"structured_outputs": {"regex": "abé"}, "max_output_tokens": 8}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "words"), [(REFUSED, "out-of-vocab"), (UNSATISFIABLE, "No output fits")]
)
def test_a_background_response_that_fails_says_why(gateway, fields, words, stream):
    name = new_text(8)
    made = ask(gateway, "a", RESPONSES, background=True, stream=stream, request_id=name, **fields)
    assert logged(gateway, made)["status"] == 400
    response = gateway.openai.with_options(api_key="sk-a").responses.retrieve(name)
    assert (response.status, response.error.code) == ("failed", "invalid_prompt")
    assert words in response.error.message
    if stream:
        assert made.status_code == (400 if fields is REFUSED else 200)
        assert words in made.text.strip().splitlines()[-1]
        *_, last = seen = replayed(gateway, "a", name)
        assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")
        assert words in last["response"]["error"]["message"]
        assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
        assert replayed(gateway, "a", name, starting_after=last["sequence_number"]) == []


def test_a_stream_of_responses_says_that_no_output_fits(gateway):
    last = events(ask(gateway, "a", RESPONSES, stream=True, **UNSATISFIABLE))[-1]
    assert "No output fits" in last["error"]["message"]


def test_the_stream_of_a_cancelled_response_ends(gateway):
    client = gateway.openai.with_options(api_key="sk-a")
    with gateway.fault("pause"):
        stream = client.responses.create(model="tiny", input="abc", background=True, stream=True)
        client.responses.cancel(next(stream).response.id)
        *_, last = stream
    assert (last.type, last.response.status) == ("response.incomplete", "cancelled")


def test_a_dying_engine_logs_its_cause_and_nothing_that_a_caller_wrote(gateway):
    """The last test, because it ends the gateway."""
    fields = {
        "stop": ["s3cret-stop"],
        "bad_words": ["s3cret-word"],
        "structured_outputs": {"choice": ["s3cret-choice"]},
        "vllm_xargs": {"fatal": "s3cret-argument"},
        "request_id": "s3cret-id",
    }
    assert ask(gateway, "a", CHAT, **fields).status_code == 503
    gateway.process.wait(120)
    assert "The engine died. no kernel takes ['<withheld>-<withheld>']" in gateway.log
    assert "num_new_reqs=1" in gateway.log
    assert "s3cret" not in gateway.log
