"""Records as APIs, logs and data sets have them. All are model-written."""

import contextlib
import csv
import gzip
import io
import json
import random

import pytest

from app.errors import UsageError
from app.recording.format import Transcript, encode, new_file_name
from app.workloads import read_workload, sample_workload
from tests.support import shared_data


def say(role, content, **more):
    return {"role": role, "content": content, **more}


SYSTEM, USER, ANSWER = say("system", "Be brief."), say("user", "Why?"), say("assistant", "So.")
SCHEMA = {"type": "object", "properties": {"cityName": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "rain", "parameters": SCHEMA}}
CALL = {"id": "c1", "type": "function", "function": {"name": "rain", "arguments": '{"a": 1}'}}
AGENT = [
    *(SYSTEM, USER, say("assistant", "Wait.", tool_calls=[CALL])),
    *(say("tool", "Yes", tool_call_id="c1"), say("user", "And?")),
]
SETTINGS = {
    "tools": [TOOL],
    "tool_choice": {"type": "function", "function": {"name": "rain"}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
    "temperature": 0.7,
    "max_tokens": 40,
}
CHAT = {"model": "m", "stream": True, "user": "u", "api_key": "k", "messages": AGENT, **SETTINGS}
RESPONSES = {
    "model": "m",
    "instructions": "Be brief.",
    "input": [
        say("user", [{"type": "input_text", "text": "Why?"}]),
        say("assistant", [{"type": "output_text", "text": "Wait."}], type="message"),
        {"type": "function_call", "call_id": "c1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "Yes"},
        say("user", "And?"),
    ],
    "tools": [{"type": "function", **TOOL["function"]}],
    "tool_choice": {"type": "function", "name": "rain"},
    "text": {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}},
    "temperature": 0.7,
    "max_output_tokens": 40,
}
USE = {"type": "tool_use", "id": "c1", "name": "rain", "input": {"a": 1}}
RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "Yes"}]}
ANTHROPIC = {
    "model": "claude",
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        USER,
        say("assistant", [{"type": "text", "text": "Wait."}, USE]),
        say("user", [RESULT, {"type": "text", "text": "And?"}]),
    ],
    "tools": [{"name": "rain", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "rain"},
    "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "temperature": 0.7,
    "max_tokens": 40,
}
TIME, ISO = 1767225600.5, "2026-01-01T00:00:00.500Z"
REQUESTS = {
    "chat": CHAT,
    "responses": RESPONSES,
    "Anthropic": ANTHROPIC,
    "OpenAI's batch": {
        "custom_id": "1",
        "method": "POST",
        "url": "/v1/responses",
        "body": RESPONSES,
    },
    "Anthropic's batch": {"custom_id": "1", "params": ANTHROPIC},
}
LOGS = {
    "nested": {
        "@timestamp": ISO,
        "request": {"http": {"body": json.dumps(CHAT)}},
        "response": {"body": {"usage": {"completion_tokens": 9}}},
    },
    "flat": {**CHAT, "ts": TIME * 1000, "usage.output_tokens": 9},
    "Langfuse's API": {
        **{"type": "GENERATION", "traceId": "t", "startTime": ISO, "model": "m", "output": ANSWER},
        "input": {"messages": AGENT, "tools": [TOOL]},
        "modelParameters": SETTINGS | {"tools": None, "temperature": "0.7"},
        "usageDetails": {"input": 50, "output": 9},
    },
    "Langfuse's storage": {
        **{"type": "GENERATION", "trace_id": "t", "start_time": "2026-01-01 00:00:00.500000"},
        "input": json.dumps([*AGENT, say("tool", TOOL)]),
        "model_parameters": json.dumps(SETTINGS | {"tools": None}),
        "usage_details": {"output": 9},
        "environment": "default",
    },
    "LiteLLM's payload": {
        **{
            "call_type": "acompletion",
            "startTime": TIME,
            "completion_tokens": 9,
            "messages": AGENT,
        },
        **{"model": "m", "model_parameters": SETTINGS, "cache_hit": False},
    },
    "LiteLLM's spend log": {
        **{"call_type": "acompletion", "startTime": ISO, "completion_tokens": 9, "messages": {}},
        **{"api_key": "k", "spend": 0.1, "proxy_server_request": CHAT},
    },
}


def lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def table(record):
    buffer = io.StringIO()
    cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
    csv.writer(buffer).writerows([record, cells])
    return buffer.getvalue()


@pytest.mark.parametrize("shape", REQUESTS | LOGS)
def test_one_request_reads_the_same_from_every_api_and_log(write, caplog, shape):
    record = (REQUESTS | LOGS)[shape]
    files = {"w.jsonl": lines(record), "w.json": lines({"data": [record]}), "w.csv": table(record)}
    for name, content in files.items():
        (prompt,) = read_workload(write(content, name))
        assert (prompt.messages, prompt.extra, prompt.raw) == (AGENT, SETTINGS, False)
        logged = (TIME, 9) if shape in LOGS else (None, None)
        assert (prompt.arrived_at, prompt.answer_tokens) == logged
    assert not caplog.text


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"instruction": "Why?", "input": "", "output": "So."}, [USER]),
        ({"instruction": "Add.", "input": "[1, 2]"}, [say("user", "Add.\n\n[1, 2]")]),
        ({"instruction": "Why?", "context": "C", "response": "So."}, [say("user", "Why?\n\nC")]),
        ({"System Prompt": "Be brief.", "question": "Why?", "response": "So."}, [SYSTEM, USER]),
        (
            {"system": "Be brief.", "contexts": ["C", "D"], "question": "Why?"},
            [SYSTEM, say("user", "C\n\nD\n\nWhy?")],
        ),
        ({"question": "Why?", "choices": ["x", "y"]}, [say("user", "Why?\n\nA. x\nB. y")]),
        (
            {"question": "Why?", "choices": {"text": ["x", "y"], "label": ["A", "B"]}},
            [say("user", "Why?\n\nA. x\nB. y")],
        ),
        ({"instruction": "Why?", "history": [["Why?", "So."]]}, [USER, ANSWER, USER]),
        ({"inputs": "Why?"}, [USER]),
        ({"prompt": [SYSTEM, USER]}, [SYSTEM, USER]),
        ([SYSTEM, USER, ANSWER], [SYSTEM, USER]),
        ({"messages": str([SYSTEM, USER])}, [SYSTEM, USER]),
        ({"contents": [{"role": "user", "parts": [{"text": "Why?"}]}]}, [USER]),
        ({"model": "m", "input": '{"question": "a"}'}, [say("user", '{"question": "a"}')]),
        ({"trace_id": "t", "input": '"Why?"'}, [USER]),
    ],
)
def test_a_data_sets_row_keeps_all_that_it_asks(write, caplog, record, messages):
    (prompt,) = read_workload(write(lines(record), "w.jsonl"))
    assert (prompt.messages, prompt.extra, caplog.text) == (messages, {}, "")


def test_what_cannot_be_replayed_is_named_once_with_its_count(write, caplog):
    record = {"model": "m", "input": "Why?", "background": True, "top_p": "high"}
    record |= {"tools": [{"type": "web_search"}], "prediction": "So."}
    prompts = read_workload(write(lines(record, record, {"prompt": "a", "hint": "b", "n": 7}), "w"))
    assert prompts[0].extra == {"prediction": {"type": "content", "content": "So."}}
    (warning,) = caplog.messages
    assert warning.endswith("background (2), top_p (2), web_search tools (2), hint (1), n (1).")


def test_a_spreadsheets_numbers_keep_their_value_or_are_named(write, caplog):
    text = "prompt;Temperature;Max Tokens;Date\na;0,7;1.000;46037,42\n"
    (prompt,) = read_workload(write(text, "w.csv"))
    assert (prompt.extra, prompt.arrived_at) == ({"temperature": 0.7, "max_tokens": 1000}, None)
    assert "line 2: \"date\" is '46037,42', a spreadsheet's count of days" in caplog.text


def test_a_traces_other_parts_do_not_make_an_export_bad(write):
    span = {"type": "SPAN", "traceId": "t", "input": "Why?"}
    workload = sample_workload(write(lines(span, span, LOGS["Langfuse's API"]), "w"), 9)
    assert (workload.total, workload.skipped) == (1, 2)


def test_a_conversation_gives_a_request_for_each_answer(write):
    prompts = read_workload(write(lines({"messages": [*AGENT, ANSWER], "tools": [TOOL]}), "w"))
    assert [prompt.messages for prompt in prompts] == [AGENT[:2], AGENT]
    assert [prompt.where for prompt in prompts] == ["line 1, turn 1", "line 1, turn 2"]
    assert all(p.conversation == "line 1" and p.extra == {"tools": [TOOL]} for p in prompts)


def test_a_log_of_bare_messages_is_not_multiplied(write):
    logged = [[USER, *[ANSWER, say("user", "And?")] * turn] for turn in range(4)]
    prompts = read_workload(write(lines(*({"messages": one} for one in logged)), "w"))
    assert [prompt.messages for prompt in prompts] == logged


def test_turns_with_no_answers_follow_the_live_ones(write):
    prompts = read_workload(write(lines({"system": "Be brief.", "turns": ["Why?", "Why?"]}), "w"))
    assert [(p.messages, p.follows, p.conversation) for p in prompts] == [
        ([SYSTEM, USER], False, "line 1"),
        ([USER], True, "line 1"),
    ]


def test_the_public_conversations_read_turn_by_turn():
    path = shared_data("workloads") / "tau_airline.jsonl"
    logged = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
    expected = [
        one[:end]
        for one in logged
        for end in range(1, len(one) + 1)
        if end == len(one) or one[end]["role"] == "assistant"
    ]
    assert [prompt.messages for prompt in read_workload(str(path))] == expected
    assert sum(p.follows for p in read_workload(str(path.with_name("spec_bench.jsonl")))) > 0


def recorded(route, body, *answers, time=TIME):
    transcript = Transcript(json.dumps(body).encode(), time)
    for number, length in enumerate(answers):
        transcript.add_answer(str(number), [1, 2]).token_ids += range(length)
    return encode(transcript, {"id": "1", "route": route, "status": 200, "target": "m"})


def test_a_recording_reads_as_a_folder_and_as_one_file(tmp_path, caplog):
    first, second = tmp_path / new_file_name(), tmp_path / new_file_name()
    routes = {"/v1/chat/completions": CHAT, "/v1/responses": RESPONSES, "/v1/messages": ANTHROPIC}
    whole = b"".join(recorded(route, body, 9) for route, body in routes.items())
    first.write_bytes(whole + whole[:200])
    second.write_bytes(
        recorded("/v1/completions", {"prompt": ["a", "b"]}, 3, 4)
        + recorded("/v1/completions", {"prompt": [5, 6]}, 0)
    )
    workload = sample_workload(str(tmp_path), 9, in_order=True)
    assert [(p.messages, p.extra, p.answer_tokens, p.arrived_at) for p in workload.prompts[:3]] == [
        (AGENT, SETTINGS, 9, TIME)
    ] * 3
    raw = [(p.messages[0]["content"], p.answer_tokens, p.raw) for p in workload.prompts[3:]]
    assert raw == [("a", 3, True), ("b", 4, True), ([5, 6], None, True)]
    assert workload.skipped == len(caplog.messages) == 1
    assert f"{first.name}, line 4" in caplog.text
    assert len(read_workload(str(second))) == 3


def test_a_recorded_prefill_is_continued(write):
    body = {"messages": [USER, ANSWER]}
    (prompt,) = read_workload(write(recorded("/v1/messages", body, 1), "w"))
    assert prompt.messages == [USER, ANSWER]
    assert prompt.extra == {"continue_final_message": True, "add_generation_prompt": False}


def test_a_recorded_batch_gives_a_request_for_each_conversation(write):
    body = {"messages": [[USER], AGENT], "max_completion_tokens": 9}
    prompts = read_workload(write(recorded("/v1/chat/completions/batch", body, 3, 4), "w"))
    assert [(p.messages, p.answer_tokens, p.conversation, p.extra) for p in prompts] == [
        ([USER], 3, None, {"max_tokens": 9}),
        (AGENT, 4, None, {"max_tokens": 9}),
    ]


def test_a_recorded_chat_request_is_sent_as_it_came(write):
    messages = [say("critic", [{"type": "novel"}], mood="very calm"), say("tool", "")]
    body = {"model": "embedded-7b", "messages": messages, "stop": '["a"]', "Temperature": 9}
    (prompt,) = read_workload(write(recorded("/v1/chat/completions", body, 1), "w"))
    assert (prompt.messages, prompt.extra) == (messages, {"stop": '["a"]'})


def test_what_only_json_can_hold_is_made_sendable(write):
    prediction = {"type": "content", "content": "So \ud83d"}
    body = {"messages": [USER], "prediction": prediction, "logit_bias": {"5": float("-inf")}}
    (prompt,) = read_workload(write(recorded("/v1/chat/completions", body, 1), "w"))
    assert prompt.extra["prediction"]["content"] == "So ?"
    assert -float("inf") < prompt.extra["logit_bias"]["5"] < -100


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/responses", {"input": "And?", "previous_response_id": "r", "tools": [TOOL]}),
        ("/v1/responses", {"input": [USER, {"type": "novel", "says": "So."}]}),
        ("/v1/completions", {"prompt": "def f(", "suffix": "return 1"}),
    ],
)
def test_a_recorded_request_with_no_form_in_chat_is_sent_as_its_tokens(write, caplog, route, body):
    (prompt,) = read_workload(write(recorded(route, body | {"top_p": 0.5}, 3), "w"))
    assert (prompt.raw, prompt.messages[0]["content"]) == (True, [1, 2])
    assert (prompt.extra, prompt.answer_tokens, prompt.arrived_at) == ({"top_p": 0.5}, 3, TIME)
    assert "token ids: 1. Only m can read those" in caplog.text


def test_a_recorded_refusal_is_not_sent_again(write, caplog):
    served = json.loads(recorded("/v1/completions", {"prompt": "a"}, 0))
    path = write(lines(*(served | {"status": code} for code in (400, 500, 499, 504))), "w")
    assert [prompt.where for prompt in read_workload(path)] == ["line 3", "line 4"]
    assert "line 1: the gateway answered this request with HTTP 400" in caplog.text


def test_a_recorded_request_may_be_larger_than_any_other_record(tmp_path):
    line = recorded("/v1/completions", {"prompt": "x" * (17 << 20)}, 1)
    (tmp_path / new_file_name()).write_bytes(line)
    assert [len(prompt.text) for prompt in read_workload(str(tmp_path))] == [17 << 20]


@pytest.mark.parametrize(
    "name", [f"{new_file_name()}.gz", "renamed.jsonl.gz"], ids=["packed", "renamed"]
)
def test_a_long_line_of_a_packed_recording_is_one_request(write, name):
    line = recorded("/v1/completions", {"prompt": "x" * (3 << 20)}, 1)
    (prompt,) = read_workload(write(gzip.compress(line), name))
    assert (len(prompt.text), prompt.answer_tokens) == (3 << 20, 1)


def test_an_empty_folder_and_a_later_recording_get_their_cause(tmp_path):
    with pytest.raises(UsageError, match=r"has no requests-\*.jsonl"):
        read_workload(str(tmp_path))
    (tmp_path / new_file_name()).write_text('{"version": 2, "prompts": ["a"]}')
    with pytest.raises(UsageError, match=r"format version 2.*Upgrade Draftgate"):
        read_workload(str(tmp_path))


def test_a_record_with_any_value_in_any_place_is_read_or_skipped(write):
    chance = random.Random(0)
    odd = [None, "", "x", 0, -1, 1e400, 10**400, True, [], [[]], [None], ["x"], {}, {"type": []}]

    def spoilt(value):
        if chance.random() < 0.04:
            return chance.choice([*odd, USER, [USER], TOOL])
        if isinstance(value, dict):
            return {key: spoilt(item) for key, item in value.items()}
        return list(map(spoilt, value)) if isinstance(value, list) else value

    sound = [
        *(REQUESTS | LOGS).values(),
        json.loads(recorded("/v1/completions", {"prompt": "a"}, 1)),
    ]
    sound += [{"messages": AGENT}, {"turns": ["a", "b"], "context": "c", "history": [["a", "b"]]}]
    requests = 0
    for record in sound:
        with contextlib.suppress(UsageError):
            for prompt in read_workload(write(lines(*(spoilt(record) for _ in range(150))), "w")):
                assert json.dumps([prompt.messages[0]["role"], prompt.extra], allow_nan=False)
                requests += 1
    assert requests > 1200
