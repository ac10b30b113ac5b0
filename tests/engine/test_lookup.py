"""Lookup drafts and predictions on the V1 runner. V2 and the trained methods: test_methods."""

import contextlib
import json

import pytest

from tests.engine import swaps
from tests.engine.distribution import FALSE_ALARM, p_value
from tests.engine.gateway import KEY, REASONING, TARGET
from tests.engine.test_options import SEEDED, THINKING, thinking
from tests.engine.test_output_is_unchanged import (
    OPEN_ENDED,
    PROMPTS,
    SAMPLES,
    SETTINGS,
    reference,
)
from tests.engine.test_several_tokens import COUNT, ending
from tests.support import DRAFTGATE

OTHER_KEY = "another-key"
SERVE = [DRAFTGATE, "serve", TARGET, "--port={port}", "--dtype=float32", "--max-model-len=512"]
SERVE += ["--kv-cache-memory-bytes=200M", "--api-key", KEY, OTHER_KEY]
SERVE += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
SERVE += [f"--reasoning-config={json.dumps(REASONING)}"]
DRAFTERS = {
    # Six blocks for requests, so that four which need two each are preempted.
    "draft-model": [f"--spec-model={TARGET}", "--num-gpu-blocks-override=7"],
    "ngram": ["--spec-method=ngram", "--spec-tokens=2", "--spec-lookup=shared", "--share-cache"],
    "suffix": ["--spec-method=suffix", "--spec-tokens=auto", "--max-spec-tokens=3"],
}
CODE = (
    "def price(items):\n    t = 0\n    for item in items:\n        t += item.cost\n    return t\n"
)
EDIT = f"# Before\n{CODE}\n# The same again\n{CODE}\n# The same again\ndef"
STORY = "Once upon a time"
on_each_drafter = pytest.mark.parametrize("drafter", DRAFTERS)
on_ngram = pytest.mark.parametrize("drafter", ["ngram"])


@pytest.fixture
def gateway(steered, drafter):
    # Without free tokens, what is verified would depend on this machine's speed.
    return steered(SERVE + DRAFTERS[drafter], "free-tokens")


@contextlib.contextmanager
def growth(gateway):
    def read():
        gateway.pin(gateway.speculation()["num_speculative_tokens"])  # It updates the counters.
        seen = gateway.scrape()
        counts = {
            (kind, source): seen.value(f"draftgate_source_{kind}_tokens_total", source=source)
            for kind in ("draft", "accepted")
            for source in ("model", "lookup", "prediction")
        }
        names = ("decode_steps", "verified_tokens", "accepted_tokens", "lookup_errors")
        counts |= {name: seen.value(f"draftgate_{name}_total") for name in names}
        return counts | {"preempted": seen.value("vllm:num_preemptions_total")}

    before, grown = read(), {}
    yield grown
    grown.update({name: count - before[name] for name, count in read().items()})


def predicting(text):
    return {"prediction": {"type": "content", "content": text}}


def complete(gateway, prompt, extra=None, **options):
    options = {"model": TARGET, "temperature": 0, "max_tokens": 48, **options}
    return gateway.openai.completions.create(prompt=prompt, extra_body=extra, **options)


@on_each_drafter
def test_greedy_tokens_are_unchanged_and_the_sources_add_up(gateway, plain):
    prompts = [EDIT, *PROMPTS]
    with growth(gateway) as grown:
        assert gateway.tokens(prompts, 40) == plain.tokens(prompts, 40)
    assert 0 < grown["accepted", "lookup"] < grown["draft", "lookup"]
    assert grown["draft", "model"] + grown["draft", "lookup"] == grown["verified_tokens"]
    assert grown["accepted", "model"] + grown["accepted", "lookup"] == grown["accepted_tokens"]
    assert grown["lookup_errors"] == grown["draft", "prediction"] == 0


def test_a_copy_goes_far_wider_than_the_drafter_and_spares_it(gateway):
    before = gateway.speculation()["engines"][0]["lookup"]["spared_steps"]
    with growth(gateway) as grown:
        gateway.tokens("one two three four five " * 8, 120)
    assert grown["decode_steps"] <= 10
    assert gateway.speculation()["engines"][0]["lookup"]["spared_steps"] > before


@on_each_drafter
def test_a_prediction_realigns_after_an_insertion_and_a_deletion(gateway, plain):
    expected = complete(plain, STORY)
    words = expected.choices[0].text.split(" ")
    nearly = " ".join([*words[:10], "quite", "needless", "words", *words[10:22], *words[25:]])
    with growth(gateway) as grown:
        answer = complete(gateway, STORY, predicting(nearly) | {"cache_salt": "unshared"})
    assert answer.choices[0].text == expected.choices[0].text
    details = answer.usage.completion_tokens_details
    assert details.accepted_prediction_tokens == grown["accepted", "prediction"] > 24
    assert details.rejected_prediction_tokens == grown["draft", "prediction"] - (
        details.accepted_prediction_tokens
    )
    assert details.rejected_prediction_tokens > 0
    assert grown["decode_steps"] < 20


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_takes_a_prediction_in_parts(gateway, plain, stream):
    ask = {"model": TARGET, "temperature": 0, "max_tokens": 24}
    ask["messages"] = [{"role": "user", "content": "Why is the sky blue?"}]
    text = plain.openai.chat.completions.create(**ask).choices[0].message.content
    parts = [{"type": "text", "text": part} for part in (text[:13], text[13:])]
    ask["prediction"] = {"type": "content", "content": parts}
    create = gateway.openai.chat.completions.create
    if stream:
        *chunks, answer = create(**ask, stream=True, stream_options={"include_usage": True})
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    else:
        answer = create(**ask)
        assert answer.choices[0].message.content == text
    assert 18 < answer.usage.completion_tokens_details.accepted_prediction_tokens < 24


@pytest.mark.parametrize("setting", ["temperature", "top_p"])
@on_ngram
def test_a_prediction_does_not_pull_sampled_tokens_to_itself(gateway, plain, setting):
    extra = SETTINGS[setting] | predicting(" York is big.")
    with growth(gateway) as grown:
        ours = gateway.tokens(OPEN_ENDED, 4, extra, n=SAMPLES)
    assert 0 < grown["accepted", "prediction"] < grown["draft", "prediction"]
    assert p_value([tokens[:3] for tokens in ours], reference(plain, setting)) > FALSE_ALARM


@pytest.mark.parametrize(
    "options",
    [{"frequency_penalty": 0.3}, {"presence_penalty": 1.5}, {"repetition_penalty": 1.1}],
    ids=str,
)
def test_penalties_count_the_tokens_of_a_wide_draft(gateway, plain, options):
    prompt = "one two three four five " * 4
    with growth(gateway) as grown:
        assert gateway.tokens(prompt, 48, options) == plain.tokens(prompt, 48, options)
    assert grown["draft", "lookup"] > 0


@on_each_drafter
def test_a_seed_gives_the_answer_of_no_drafter_while_k_and_the_width_move(gateway, plain):
    expected = plain.tokens(EDIT, 32, **SEEDED)
    with gateway.must_accept_and_reject():
        assert [gateway.tokens(EDIT, 32, **SEEDED) for _ in range(3)] == [expected] * 3


@pytest.mark.parametrize("budget", [0, 3])
def test_a_thinking_budget_holds_inside_a_wide_draft(gateway, plain, budget):
    with growth(gateway) as grown:
        assert thinking(gateway, THINKING, budget) == thinking(plain, THINKING, budget)
    assert grown["accepted", "lookup"] > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_inside_a_wide_draft(gateway, plain, stream):
    options = COUNT | {"stop": "h, cat, d", "max_tokens": 40}
    with growth(gateway) as grown:
        assert ending(gateway, stream, **options) == ending(plain, stream, **options)
    assert grown["accepted", "lookup"] > 0


def test_a_grammar_and_a_tool_call_overrule_a_prediction(gateway, plain):
    city = {"type": "string", "enum": ["Paris", "Rome"]}
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    schema["additionalProperties"] = False
    ask = {"model": TARGET, "temperature": 0, "max_tokens": 96}
    ask["messages"] = [{"role": "user", "content": 'Answer {"city": "Oslo"} for me.'}]
    named = {"type": "function", "function": {"name": "weather"}}
    tool = {"type": "function", "function": {"name": "weather", "parameters": schema}}
    formatted = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}

    def answers(server):
        create, wrong = server.openai.chat.completions.create, predicting('{"city": "Oslo"}')
        text = create(**ask, **wrong, response_format=formatted).choices[0].message.content
        called = create(**ask, **wrong, tools=[tool], tool_choice=named).choices[0].message
        return text, called.tool_calls[0].function.arguments

    with growth(gateway) as grown:
        ours = answers(gateway)
    assert ours == answers(plain)
    assert json.loads(ours[0])["city"] in city["enum"]
    assert grown["draft", "prediction"] + grown["draft", "lookup"] > 0


@on_ngram
def test_a_prediction_with_crlf_is_as_good_as_one_with_lf(gateway):
    def accepted(text):
        answer = complete(
            gateway, "def mean(values):\n", predicting(text) | {"cache_salt": str(len(text))}
        )
        return answer.usage.completion_tokens_details.accepted_prediction_tokens

    text = complete(gateway, "def mean(values):\n").choices[0].text
    assert text.count("\n") > 3
    assert accepted(text.replace("\n", "\r\n")) == accepted(text) > 36


@on_ngram
@pytest.mark.parametrize("kind", ["schema", "tool", "numbered lines"])
def test_hints_save_steps_change_nothing_and_are_no_prediction(gateway, plain, kind):
    keys = ["is_the_sky_blue_today", "was_it_raining_at_noon", "will_there_be_snow_at_night"]
    schema = {"type": "object", "properties": {key: {"type": "boolean"} for key in keys}}
    schema |= {"required": keys, "additionalProperties": False}
    tool = {
        "type": "function",
        "function": {"name": "weather", "parameters": schema, "strict": True},
    }
    numbered = "".join(f"{n}: {line}\n" for n, line in enumerate(CODE.splitlines(), 1))
    content, fields = {
        "schema": (
            "Weather?",
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "w", "schema": schema},
                }
            },
        ),
        "tool": (
            "Weather?",
            {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "weather"}}},
        ),
        "numbered lines": (
            [{"type": "text", "text": numbered}],
            {"structured_outputs": {"choice": [CODE]}},
        ),
    }[kind]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, **fields}
    body |= {"max_tokens": 64, "return_token_ids": True}

    def ask(server, salt, **more):
        answer = server.http.post(
            "/v1/chat/completions", json=body | more | {"cache_salt": kind + salt}
        )
        return answer.raise_for_status().json()["choices"][0]["token_ids"]

    with growth(gateway) as hinted:
        assert ask(gateway, "hinted") == ask(plain, "")
    with growth(gateway) as without:  # A prediction takes the place of the hints.
        ask(gateway, "without", **predicting("?"))
    assert hinted["decode_steps"] < 0.75 * without["decode_steps"]
    assert hinted["accepted", "lookup"] > hinted["draft", "prediction"] == 0


def test_preempted_requests_go_on_unchanged(gateway, plain):
    prompts = [f"# Version {number}\n{EDIT}" for number in range(5)]
    with growth(gateway) as grown:
        assert gateway.tokens(prompts, 96) == plain.tokens(prompts, 96)
    assert grown["preempted"] > 0
    assert grown["accepted", "lookup"] > 100


@on_ngram
def test_shared_answers_never_cross_a_salt_or_a_key(gateway):
    def steps(salt, key=KEY):
        with growth(gateway) as grown:
            headers = {"Authorization": f"Bearer {key}"}
            complete(gateway, "A poem on rain:", {"cache_salt": salt}, extra_headers=headers)
        return grown["decode_steps"]

    first = steps("a")
    assert steps("a") < 8 < first
    assert steps("b") == steps("a", OTHER_KEY) == first


@on_ngram
def test_with_share_cache_a_prompt_is_cached_for_every_key(gateway):
    def cached(key):
        client = gateway.openai.with_options(api_key=key)
        response = client.responses.create(model=TARGET, input="rain " * 200, max_output_tokens=1)
        return response.usage.input_tokens_details.cached_tokens

    assert cached(KEY) == 0 < cached(OTHER_KEY)


@pytest.mark.parametrize(
    ("drafter", "tokens", "back"), [("draft-model", 2, "auto"), ("ngram", 0, 2)]
)
def test_a_pin_turns_off_a_lookup_that_was_not_asked_for_and_k_0_any(gateway, tokens, back):
    assert not gateway.pin(tokens)["engines"][0]["lookup"]["active"]
    with growth(gateway) as grown:
        answer = complete(gateway, EDIT, predicting(CODE), max_tokens=12)
    assert grown["verified_tokens"] == grown["draft", "model"] <= tokens * grown["decode_steps"]
    assert answer.usage.completion_tokens_details.accepted_prediction_tokens == 0
    assert gateway.pin(back)["engines"][0]["lookup"]["active"]


def test_the_draft_models_own_passes_draft_what_the_target_gives(gateway):
    """The target drafts for itself, so only the 8-bit weights can make a draft wrong."""
    assert "quick_draft" in gateway.log
    assert "keeps vLLM's own passes" not in gateway.log
    gateway.pin(3)
    with growth(gateway) as grown:
        gateway.tokens(PROMPTS, 32)
    gateway.pin("auto")
    assert grown["accepted_tokens"] > 0.75 * grown["verified_tokens"] > 0


@pytest.mark.parametrize("sampling", [{"temperature": 1}, {"temperature": 1.5, "top_p": 0.7}])
def test_sampled_drafts_are_accepted_nearly_as_often_as_greedy_ones(gateway, sampling):
    """The target drafts for itself. Its greedy drafts would be right in under half of the steps."""
    gateway.pin(1)
    with growth(gateway) as grown:
        gateway.tokens([STORY] * 4, 48, **sampling)
    gateway.pin("auto")
    assert grown["accepted_tokens"] > 0.65 * grown["verified_tokens"] > 0


@pytest.mark.parametrize("drafter", ["draft-model", "ngram"], ids=["worker", "scheduler"])
def test_an_error_turns_the_lookup_off_and_the_drafter_goes_on(gateway, plain):
    """The last test here, because the lookup stays off."""
    with growth(gateway) as grown, gateway.fault("fail-lookup"):
        assert gateway.tokens(EDIT, 24) == plain.tokens(EDIT, 24)
    assert (grown["lookup_errors"], grown["draft", "lookup"]) == (1, 0)
    assert grown["accepted", "model"] == grown["accepted_tokens"] > 0
    (engine,) = gateway.speculation()["engines"]
    assert engine["mode"] != "fallback"
    assert "ZeroDivisionError" in engine["lookup"]["reason"]
    assert "The lookup failed" in gateway.log


@pytest.mark.parametrize("drafter", ["draft-model"])
def test_a_swap_renews_a_draft_models_tied_head_and_its_8_bit_copy(gateway, real_model, tmp_path):
    other = swaps.scrambled(real_model, tmp_path / "other")
    (notes,) = swaps.assert_swaps_change_only_the_drafter(
        gateway, real_model, other, lambda: gateway.tokens(STORY, 6)
    )
    assert "8 bits" in notes["after"]["drafter"]


@on_ngram
def test_a_drafter_with_no_weights_has_no_swap(gateway):
    response = swaps.put(gateway, model=TARGET)
    assert (response.status_code, "ngram has no weights" in response.text) == (409, True)
    assert swaps.shown(gateway)["checkpoint"] is None
