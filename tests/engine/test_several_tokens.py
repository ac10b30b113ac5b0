"""An answer that ends in the middle of an accepted draft ends where the baseline's does."""

import json

import pytest

from tests.engine.gateway import TARGET
from tests.engine.streams import ROUTES, calls_of, comparable, request

# The answer is ", dog, fish, cat, dog," and all of that is drafted.
COUNT = {"model": TARGET, "prompt": "cat, dog, fish, " * 4 + "cat", "temperature": 0, "logprobs": 1}


def ending(gateway, stream, **options):
    if stream:
        usage = {"include_usage": True}
        chunks = list(
            gateway.openai.completions.create(**options, stream=True, stream_options=usage)
        )
    else:
        chunks = [gateway.openai.completions.create(**options)]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    return {
        "text": "".join(choice.text for choice in choices),
        "logprobs": [token for choice in choices for token in choice.logprobs.tokens],
        "usage": chunks[-1].usage.completion_tokens,
        "reason": choices[-1].finish_reason,
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "max_tokens", "text", "usage", "reason"),
    [
        (" dog", 9, ",", 2, "stop"),
        ("g, fi", 9, ", do", 4, "stop"),
        (" dog", 3, ",", 2, "stop"),  # Both fall in the second step, and the earlier one wins.
        (" fish", 3, ", dog,", 3, "length"),
    ],
)
def test_a_stop_string(drafting, plain, stream, stop, max_tokens, text, usage, reason):
    options = COUNT | {"stop": stop, "max_tokens": max_tokens}
    ours = ending(drafting, stream, **options)
    assert (ours["text"], ours["usage"], ours["reason"]) == (text, usage, reason)
    assert ours == ending(plain, stream, **options)


@pytest.mark.parametrize("stream", [False, True])
def test_the_end_of_text(ngram, plain, stream):
    turn = "<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\n"
    options = COUNT | {"prompt": f"{turn}Yes.<|im_end|>\n" * 4 + turn, "max_tokens": 9}
    before = ngram.total("draftgate_accepted_tokens_total")
    ours = ending(ngram, stream, **options)
    # After "Yes" the draft is ".", the end of text and one token beyond it.
    assert ngram.total("draftgate_accepted_tokens_total") - before == 3
    assert (ours["text"], ours["usage"], ours["reason"]) == ("Yes.", 3, "stop")
    assert ours == ending(plain, stream, **options)


def test_json_mode(drafting):
    turn = [
        {"role": "user", "content": "Describe the cat as JSON."},
        {"role": "assistant", "content": '{"name": "Tom", "age": 3}'},
    ]
    before = drafting.total("draftgate_accepted_tokens_total")
    answer = drafting.openai.chat.completions.create(
        model=TARGET,
        messages=turn * 2 + turn[:1],
        response_format={"type": "json_object"},
        temperature=0,
        max_tokens=32,
    )
    assert json.loads(answer.choices[0].message.content) == {"name": "Tom", "age": 3}
    assert drafting.total("draftgate_accepted_tokens_total") > before


@pytest.mark.parametrize("route", ROUTES)
def test_two_streamed_tool_calls(ngram, plain, route):
    calls = [(name, {"city": "Porto"}) for name in ("get_weather", "get_time")]
    written = (json.dumps({"name": name, "arguments": given}) for name, given in calls)
    text = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)
    turn = [{"role": "user", "content": "Porto?"}, {"role": "assistant", "content": text}]
    body = request(route, turn * 3 + turn[:1], max_tokens=80)
    body |= {"model": TARGET, "temperature": 0, "stream": True}

    def events(gateway):
        lines = gateway.http.post(ROUTES[route], json=body).raise_for_status().text.split("\n")
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    before = ngram.total("draftgate_accepted_tokens_total")
    ours = events(ngram)
    assert ngram.total("draftgate_accepted_tokens_total") - before > 20
    assert calls_of(ours) == calls
    assert comparable(ours) == comparable(events(plain))
