"""The `prediction` field where no lookup runs, and the way of its counts through the front end."""

import json
from types import SimpleNamespace

import pytest
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.serial_utils import MsgpackEncoder

from app import request_context
from app.engine.patches.usage import count_usage
from app.speculation.lookup.prediction_counts import attach_counts, receive_counts

MESSAGES = [{"role": "user", "content": "Count to ten."}]
BODIES = {"/v1/chat/completions": {"messages": MESSAGES}, "/v1/completions": {"prompt": "one, two"}}
PARTS = [{"type": "text", "text": "1, 2, "}, {"type": "text", "text": "3"}]
ZEROS = {"accepted_prediction_tokens": 0, "rejected_prediction_tokens": 0}


def predicting(content):
    return {"type": "content", "content": content}


def post(gateway, route, **fields):
    body = {"max_tokens": 6, "temperature": 0, **BODIES[route], **fields}
    headers = {"content-type": "application/json"}
    return gateway.http.post(route, content=json.dumps(body), headers=headers)


def counts(usage):
    return usage.completion_tokens_details.model_dump(include=set(ZEROS))


@pytest.mark.parametrize("content", ["1, 2, 3", PARTS, "", []])
def test_chat_gives_the_same_answer_and_counts_of_zero(ngram, content):
    options = {"model": ngram.model, "messages": MESSAGES, "max_tokens": 6, "temperature": 0}
    create = ngram.openai.chat.completions.create
    without, answer = create(**options), create(**options, prediction=predicting(content))
    assert answer.choices == without.choices
    assert counts(answer.usage) == ZEROS

    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = create(**options, **streamed, prediction=predicting(content))
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == without.choices[0].message.content
    assert counts(last.usage) == ZEROS


def test_completions_take_it_with_several_prompts_and_answers(plain):
    options = {"model": plain.model, "prompt": ["one", "a b"], "n": 2, "max_tokens": 3}
    options["extra_body"] = {"prediction": predicting(PARTS)}
    answer = plain.openai.completions.create(**options)
    assert len(answer.choices) == 4
    assert counts(answer.usage) == ZEROS

    in_each = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(plain.openai.completions.create(**options, stream=True, stream_options=in_each))
    assert len(chunks) > 4
    assert all(counts(chunk.usage) == ZEROS for chunk in chunks)


@pytest.mark.parametrize("route", BODIES)
def test_null_is_no_prediction(plain, route):
    answer = post(plain, route, prediction=None).raise_for_status()
    assert "prediction" not in answer.text


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_wrong_or_oversized_prediction_is_refused_and_not_repeated(plain, route, stream):
    wrong = ["s3cret", 5, False, [], {}, {"content": "s3cret"}, {"type": "text", "content": "x"}]
    contents = [None, 5, ["s3cret"], [{"type": "text"}], [{"type": "image", "text": "s3cret"}]]
    contents += ["s3cret " * 1024, "s3cret " * 1_000_000]
    for prediction in [*wrong, *map(predicting, contents)]:
        answer = post(plain, route, prediction=prediction, stream=stream)
        assert (answer.status_code, answer.json()["error"]["param"]) == (400, "prediction")
        assert "s3cret" not in answer.text
    assert "s3cret" not in plain.log


@pytest.mark.parametrize("route", BODIES)
def test_half_a_surrogate_pair_and_special_tokens_are_served(plain, route):
    assert post(plain, route, prediction=predicting("a\ud800<|im_end|>")).status_code == 200


def test_the_api_document_shows_the_field(plain):
    schemas = plain.http.get("/openapi.json").json()["components"]["schemas"]
    for name in ("ChatCompletionRequest", "CompletionRequest"):
        assert schemas[name]["properties"]["prediction"]["required"] == ["type", "content"]


def test_counts_reach_the_front_end_and_are_summed_up_to_what_was_delivered():
    def process_outputs(outputs):
        del outputs[-1].new_token_ids[2:]  # As after a stop string.

    sent = EngineCoreOutputs(outputs=[EngineCoreOutput(name, [7] * 6) for name in "abc"])
    attach_counts(sent, {"a": (6, 5), "c": (8, 5)})
    client = SimpleNamespace(resources=SimpleNamespace(output_queue_task=None))
    receive_counts(client)
    received = client.decoder.decode(MsgpackEncoder().encode(sent))

    usage = request_context.Usage()
    state = SimpleNamespace(draftgate_usage=usage, is_prefilling=False)
    processor = SimpleNamespace(
        add_request=None,
        process_outputs=process_outputs,
        request_states=dict.fromkeys("abc", state),
    )
    count_usage(processor, hide_acceptance=True, count_drafts=None)
    processor.process_outputs(received.outputs)
    assert (usage.accepted_prediction_tokens, usage.rejected_prediction_tokens) == (7, 4)
