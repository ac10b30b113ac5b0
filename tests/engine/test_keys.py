"""Teams that share one real engine, whose key file is mounted as Kubernetes mounts a secret."""

import contextlib
import hashlib
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
from safetensors.numpy import save_file

from testkit.fuzz.answers import plain_request
from testkit.tiny_model import WIDTH
from tests.engine.gateway import ADMIN_KEY, FAULTS, KEY, PLUGINS, eventually, serving
from tests.engine.test_guards import CHAT, COMPLETIONS, ROUTES, connect, logged
from tests.engine.test_recording import record_of, recorded
from tests.support import DRAFTGATE

KEYS = f"""\
{KEY}
sha256:{hashlib.sha256(b"sk-search").hexdigest()} name=search
sk-batch name=batch max_sequences=2 tokens_per_minute=1000000 priority=10
sk-urgent name=urgent priority=-5
sk-slow name=slow tokens_per_minute=60
sk-paced name=paced tokens_per_minute=6000
"""
DEPLOYMENT = """\
version: 1
drafter: {method: ngram, num_speculative_tokens: 3, prompt_lookup_min: 1, prompt_lookup_max: 3}
engine:
  served_model_name: tiny
  dtype: bfloat16
  max_num_seqs: 2
  max_num_queued_reqs: 16
  scheduling_policy: priority
  enable_lora: true
server: {api_key_file: secret/keys, close_adapters: true, log_format: json, record: traffic}
"""
BATCH = f"{CHAT}/batch"
LONG = {"max_tokens": 400, "ignore_eos": True, "stream": True}
_versions = itertools.count()


def mount(folder, text):
    """As the kubelet does: a new folder, and then one rename of the link to it."""
    version = folder / f"secret/..{next(_versions)}"
    version.mkdir(parents=True)
    if text is not None:
        (version / "keys").write_text(text)
    (link := version.with_name("..data_tmp")).symlink_to(version.name)
    link.replace(link.with_name("..data"))


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("teams")
    mount(folder, KEYS)
    (folder / "secret/keys").symlink_to("..data/keys")
    (folder / "deployment.yaml").write_text(DEPLOYMENT)
    command = [DRAFTGATE, "serve", tiny_model, "--config=deployment.yaml", "--port={port}", FAULTS]
    variables = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with serving(
        command, folder, PYTHONPATH=PLUGINS, DRAFTGATE_ADMIN_KEY=ADMIN_KEY, **variables
    ) as gateway:
        yield gateway


@pytest.fixture(autouse=True)
def _every_share_comes_back_and_no_key_is_shown(gateway):
    yield
    eventually(lambda: not gateway.total("draftgate_queue_length"))
    assert free_sequences(gateway) == 2
    shown = gateway.log + gateway.http.get("/metrics").text + recorded(gateway).decode()
    keys = [line.split()[0] for line in KEYS.splitlines()]
    assert [key for key in (*keys, "sk-search", "sk-next", ADMIN_KEY) if key in shown] == []


def request(gateway, name, route=COMPLETIONS, headers=None, **fields):
    body = plain_request(route, "tiny", "abcabcabc", 24) | {"temperature": 0} | fields
    headers = {"Authorization": f"Bearer sk-{name}", **(headers or {})}
    return gateway.http.build_request("POST", route, json=body, headers=headers)


def ask(gateway, *args, **fields):
    return gateway.http.send(request(gateway, *args, **fields))


def opened(gateway, *args, **fields):
    """A stream that the engine has taken."""
    response = gateway.http.send(request(gateway, *args, **fields | {"stream": True}), stream=True)
    return contextlib.closing(response.raise_for_status())


def models(gateway, name):
    return gateway.http.get("/v1/models", headers={"Authorization": f"Bearer sk-{name}"})


def free_sequences(gateway):
    return int(models(gateway, "batch").headers["x-ratelimit-remaining-requests"])


def growth(gateway, name):
    """A function that says how much a counter, of that key or else of all, has grown since now."""
    before = gateway.scrape()

    def grown(counter, **labels):
        labels |= {"key_name": name} if counter.startswith("key_") else {}
        full = f"{'draftgate_' * (':' not in counter)}{counter}_total"
        return gateway.total(full, **labels) - sum(before.values(full, **labels))

    return grown


def drafts_agree(grown):
    kinds = ("verified_tokens", "accepted_tokens")
    return all(grown(f"key_{kind}") == grown(kind) for kind in kinds)


def usage_of(response):
    usage = {}
    for line in response.text.splitlines():
        if (line := line.removeprefix("data: ")).startswith("{"):
            event = json.loads(line)
            usage |= event.get("usage") or event.get("response", {}).get("usage") or {}
    names = ("prompt_tokens", "completion_tokens")
    return [
        usage[name] for name in (names if names[0] in usage else ("input_tokens", "output_tokens"))
    ]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        *[(route, {}) for route in (*ROUTES, BATCH)],
        *[(route, {"stream": True}) for route in ROUTES[2:]],
        (CHAT, {"stream": True, "stream_options": {"include_usage": True}}),
        (CHAT, {"n": 3, "temperature": 1}),
        (COMPLETIONS, {"n": 2, "temperature": 1, "prompt": ["ab", "cdcd"]}),
        (COMPLETIONS, {"n": 2, "use_beam_search": True, "prompt": ["ab", "cd"], "max_tokens": 3}),
    ],
)
def test_a_keys_counters_agree_with_the_usage_of_its_responses(gateway, route, fields):
    grown, others = growth(gateway, "search"), growth(gateway, "batch")
    response = ask(gateway, "search", route, **fields).raise_for_status()
    assert logged(gateway, response)["key_name"] == "search"
    assert [grown("key_prompt_tokens"), grown("key_output_tokens")] == usage_of(response)
    assert grown("key_requests") == grown("key_requests", outcome="completed") == 1
    assert (drafts_agree(grown), others("key_output_tokens")) == (True, 0)
    assert "x-ratelimit-limit-tokens" not in response.headers


def test_the_drafts_of_an_answer_that_a_stop_string_ends_are_counted(gateway):
    text = ask(gateway, "search", max_tokens=60).json()["choices"][0]["text"]
    grown = growth(gateway, "search")
    response = ask(gateway, "search", max_tokens=400, stop=text[:50])
    assert response.json()["choices"][0]["finish_reason"] == "stop"
    eventually(lambda: grown("key_verified_tokens") and drafts_agree(grown))
    assert grown("key_output_tokens") == usage_of(response)[1] == 50


def test_an_aborted_stream_is_counted_and_pays_for_its_tokens(gateway):
    grown = growth(gateway, "batch")
    with gateway.fault("slow"), opened(gateway, "batch", **LONG) as stream:
        lines = stream.iter_lines()
        while not grown("accepted_tokens"):
            next(lines)
    eventually(lambda: grown("key_requests", outcome="aborted") == 1)
    eventually(lambda: grown("key_accepted_tokens") and drafts_agree(grown))
    line = logged(gateway, stream)
    assert grown("key_prompt_tokens") == line["prompt_tokens"] == 9
    assert 2 < grown("key_output_tokens") == line["output_tokens"] < 400


def test_an_aborted_beam_search_is_not_free(gateway):
    grown, search = growth(gateway, "batch"), {"use_beam_search": True, "n": 2, "max_tokens": 400}
    asked = request(gateway, "batch", **search)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nhost: a\r\nx-api-key: sk-batch\r\n"
    head += f"content-type: application/json\r\ncontent-length: {len(asked.content)}\r\n\r\n"
    with gateway.fault("slow"), connect(gateway, head.encode() + asked.content):
        eventually(lambda: grown("vllm:generation_tokens") > 2)
    eventually(lambda: grown("key_requests", outcome="aborted") == 1)
    assert (grown("key_prompt_tokens"), 2 < grown("key_output_tokens") < 800) == (9, True)


def test_a_request_above_the_keys_sequences_is_refused_at_once_and_not_retried(gateway):
    grown, client = (
        growth(gateway, "batch"),
        gateway.openai.with_options(api_key="sk-batch", max_retries=2),
    )
    with pytest.raises(openai.RateLimitError, match=r"16 answers.*max_sequences=2"):
        client.completions.create(model="tiny", prompt="a", n=16)
    assert grown("key_requests") == grown("key_requests", outcome="limited") == 1
    assert ask(gateway, "batch", prompt=["a", "b", "c"]).status_code == 429


@pytest.mark.parametrize("route", [*ROUTES, BATCH, "/tokenize"])
def test_a_key_at_its_sequences_gets_429_and_another_is_served(gateway, route):
    with contextlib.ExitStack() as stack:
        with gateway.fault("pause"):
            held = stack.enter_context(opened(gateway, "batch", n=2, temperature=1))
            refused = ask(gateway, "batch", route)
            other = stack.enter_context(opened(gateway, "search"))
        assert all(stream.read().endswith(b"[DONE]\n\n") for stream in (held, other))
    assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
    assert int(refused.headers["retry-after"]) >= 1
    assert refused.headers["x-ratelimit-remaining-requests"] == "0"
    assert ask(gateway, "batch", route).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_keeps_to_its_sequences_is_never_refused(gateway, stream):
    def status(_):
        return ask(gateway, "batch", max_tokens=1, stream=stream).status_code

    with ThreadPoolExecutor(2) as clients:
        assert set(clients.map(status, range(100))) == {200}


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": "hot"},
        {"model": "another"},
        {"prompt": "a" * 600, "stream": True},
        {"top_k": 2**64, "temperature": 1, "stream": True},
        {"structured_outputs": {"regex": "abé"}, "stream": True},
    ],
)
def test_a_request_that_fails_gives_its_share_back(gateway, fields):
    grown = growth(gateway, "batch")
    logged(gateway, ask(gateway, "batch", **fields))
    assert (grown("key_requests", outcome="invalid"), free_sequences(gateway)) == (1, 2)


def test_a_full_queue_costs_a_key_nothing(gateway):
    with contextlib.ExitStack() as stack, gateway.fault("pause"):
        stack.enter_context(opened(gateway, "search", n=16, temperature=1))
        assert (ask(gateway, "batch").status_code, free_sequences(gateway)) == (503, 2)


def test_background_responses_hold_their_share_until_they_end_or_are_cancelled(gateway):
    grown, route = growth(gateway, "batch"), "/v1/responses"
    with gateway.fault("pause"):
        first, _, third = [ask(gateway, "batch", route, background=True) for _ in range(3)]
        assert third.status_code == 429
        ask(gateway, "batch", f"{route}/{first.json()['id']}/cancel").raise_for_status()
        eventually(lambda: free_sequences(gateway) == 1)
    eventually(lambda: grown("key_output_tokens") == 24)
    assert grown("key_requests", outcome="aborted") == 1


def test_tokens_are_taken_from_the_minutes_limit(gateway):
    response = ask(gateway, "slow", max_tokens=300, ignore_eos=True).raise_for_status()
    assert response.headers["x-ratelimit-limit-tokens"] == "60"
    assert response.headers["x-ratelimit-remaining-tokens"] == "0"
    for route in ROUTES:
        refused = ask(gateway, "slow", route)
        assert "tokens_per_minute=60" in refused.json()["error"]["message"]
        assert 120 < int(refused.headers["retry-after"]) <= 309


def test_the_openai_client_waits_as_long_as_it_is_told_and_is_then_served(gateway):
    client = gateway.openai.with_options(api_key="sk-paced", max_retries=1)
    grown = growth(gateway, "paced")
    with (
        gateway.fault("pause"),
        opened(gateway, "paced", user="a" * 30_000),  # It holds the whole minute's tokens.
        client.completions.create(model="tiny", prompt="a", max_tokens=400, stream=True) as stream,
    ):
        assert grown("key_requests", outcome="limited") == 1
        assert stream.response.request.headers["x-stainless-retry-count"] == "1"


@pytest.mark.parametrize(
    ("name", "route", "asked", "priority"),
    [
        ("batch", COMPLETIONS, {"priority": -1000}, 10),
        ("batch", CHAT, {"headers": {"X-Vllm-Priority": "-1000"}}, 10),
        ("batch", BATCH, {"priority": -1000}, 10),
        ("batch", "/v1/responses", {"priority": 20}, 20),
        ("batch", "/v1/messages", {}, 10),
        ("batch", COMPLETIONS, {"use_beam_search": True, "max_tokens": 1}, 10),
        ("urgent", COMPLETIONS, {}, -5),
    ],
)
def test_a_key_cannot_ask_for_a_better_priority(gateway, name, route, asked, priority):
    assert logged(gateway, ask(gateway, name, route, **asked))["priority"] == priority


def test_the_engine_serves_by_the_keys_priority(gateway):
    with contextlib.ExitStack() as stack:
        with gateway.fault("pause"):
            stack.enter_context(opened(gateway, "urgent", n=2, temperature=1, ignore_eos=True))
            pushy = stack.enter_context(opened(gateway, "batch", priority=-1000))
            later = stack.enter_context(
                opened(gateway, "search", n=2, temperature=1, ignore_eos=True)
            )
        assert all(stream.read() for stream in (pushy, later))
    first_tokens = [
        record["arrived_at"] + record["first_token_seconds"]
        for record in (record_of(gateway, one.headers["x-request-id"]) for one in (later, pushy))
    ]
    assert first_tokens[0] < first_tokens[1]


def test_only_the_admin_loads_an_adapter_and_its_name_is_logged_and_recorded(gateway, tmp_path):
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    layer, zeros = "base_model.model.model.layers.0.self_attn.o_proj", np.zeros((8, WIDTH), "f")
    weights = {f"{layer}.lora_A.weight": zeros, f"{layer}.lora_B.weight": zeros.T.copy()}
    save_file(weights, tmp_path / "adapter_model.safetensors")

    def statuses(action):
        url = f"{gateway.url}/v1/{action}_lora_adapter"
        body = {"lora_name": "legal", "lora_path": str(tmp_path)}
        keys = ("sk-search", ADMIN_KEY)
        return [
            httpx.post(url, json=body, headers={"x-api-key": k}, timeout=120).status_code
            for k in keys
        ]

    assert statuses("load") == [401, 200]
    for model, adapter in (("legal", "legal"), ("tiny", None)):
        response = ask(gateway, "search", model=model).raise_for_status()
        record = record_of(gateway, response.headers["x-request-id"])
        assert (record["key_name"], record["target"], record["adapter"]) == (
            "search",
            "tiny",
            adapter,
        )
        assert logged(gateway, response)["model"] == model
    assert statuses("unload") == [401, 200]


def test_a_key_is_replaced_under_its_running_stream(gateway):
    folder = gateway.server.log.parent
    with contextlib.ExitStack() as stack:
        with gateway.fault("pause"):
            stream = stack.enter_context(opened(gateway, "batch"))
            mount(folder, KEYS.replace("sk-batch", "sk-next"))
            eventually(lambda: models(gateway, "batch").status_code == 401)
            assert models(gateway, "next").headers["x-ratelimit-remaining-requests"] == "1"
        assert stream.read().endswith(b"[DONE]\n\n")
    assert logged(gateway, stream)["output_tokens"] == 24
    mount(folder, KEYS)
    eventually(lambda: models(gateway, "batch").is_success)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sk-next sk-batch", "line 1: word 1"),
        ("sk-next\nname=a", "line 2: this"),
        (None, "Cannot read"),
    ],
)
def test_a_broken_file_keeps_the_last_good_keys_and_opens_nothing(gateway, text, cause):
    mount(gateway.server.log.parent, text)
    eventually(lambda: gateway.total("draftgate_key_file_ok") == 0 and cause in gateway.log)
    assert [models(gateway, name).status_code for name in ("search", "next")] == [200, 401]
    assert httpx.get(f"{gateway.url}/v1/models").status_code == 401
    assert gateway.total("draftgate_keys") == 6
    mount(gateway.server.log.parent, KEYS)
    eventually(lambda: gateway.total("draftgate_key_file_ok") == 1)


def test_an_emptied_file_revokes_every_key_and_opens_nothing(gateway):
    mount(gateway.server.log.parent, "")
    eventually(lambda: "all of its keys are revoked" in gateway.log)
    assert models(gateway, "search").status_code == 401
    for headers in ({}, {"x-api-key": KEY}, {"x-api-key": ""}):
        assert httpx.get(f"{gateway.url}/v1/models", headers=headers).status_code == 401
    mount(gateway.server.log.parent, KEYS)
    eventually(lambda: models(gateway, "search").is_success)
