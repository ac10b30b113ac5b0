"""An agent's request, as each framework and tracer logs it. All are model-written."""

import contextlib
import copy
import json
import random

import pytest

from app.errors import UsageError
from app.workloads import read_workload, sample_workload
from tests.fast.test_workload_shapes import lines, say, table

RULE, ASKED, WAIT, SAID = "Be brief.", "Is it wet in Porto?", "Let me look.", "Light rain, 14 C"
ARGS = {"city": "Porto"}
ARGUMENTS = json.dumps(ARGS)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
RAIN = {"name": "rain", "description": "Tells the weather."}
TOOL = {"type": "function", "function": RAIN | {"parameters": SCHEMA}}
CALL = {"id": "c1", "type": "function", "function": {"name": "rain", "arguments": ARGUMENTS}}
CHAT = [
    *(say("system", RULE), say("user", ASKED)),
    *(say("assistant", WAIT, tool_calls=[CALL]), say("tool", SAID, tool_call_id="c1")),
]


def parts(role, *given, key="parts", **more):
    return {"role": role, key: list(given), **more}


def otel(text):
    return {"type": "text", "content": text}


def text(given):
    return {"type": "text", "text": given}


def generation(given, **more):
    return {"id": "g", "traceId": "t", "type": "GENERATION", "model": "m", "input": given, **more}


def attributes(given):
    return {"metadata": json.dumps({"attributes": given})}


def serialized(name, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain", name], "kwargs": fields}


OTEL = [
    parts("user", otel(ASKED)),
    parts(
        "assistant",
        otel(WAIT),
        {"type": "tool_call", "id": "c1", "name": "rain", "arguments": ARGS},
        finish_reason="tool_call",
    ),
    parts("tool", {"type": "tool_call_response", "id": "c1", "response": SAID}),
]
OTEL_ATTRIBUTES = {
    "gen_ai.operation.name": "chat",
    "gen_ai.system_instructions": json.dumps([otel(RULE)]),
    "gen_ai.tool.definitions": json.dumps([{"type": "function", **TOOL["function"]}]),
}
OTEL_SPAN = OTEL_ATTRIBUTES | {"gen_ai.input.messages": json.dumps(OTEL)}
LANGCHAIN_CALL = {"name": "rain", "args": ARGS, "id": "c1", "type": "tool_call"}
GEMINI = [
    parts("user", {"text": ASKED}),
    parts("model", {"text": WAIT}, {"function_call": {"name": "rain", "args": ARGS}}),
    parts("user", {"functionResponse": {"name": "rain", "response": SAID}}),
]
SHAPES = {
    "OpenTelemetry in Langfuse": generation(OTEL, **attributes(OTEL_ATTRIBUTES)),
    "a span": {"name": "chat m", "context": {"span_id": "1"}, "attributes": OTEL_SPAN},
    "a span's events": {
        "spanId": "1",
        "attributes": {"gen_ai.tool.definitions": [TOOL]},
        "events": [
            {"name": "gen_ai.system.message", "attributes": {"content": RULE}},
            {"name": "gen_ai.user.message", "attributes": {"content": ASKED}},
            {
                "name": "gen_ai.assistant.message",
                "attributes": {"content": WAIT, "tool_calls": json.dumps([CALL])},
            },
            {"name": "gen_ai.tool.message", "attributes": {"content": SAID, "id": "c1"}},
            {"name": "gen_ai.choice", "attributes": {"message": "Yes."}},
        ],
    },
    "OpenLLMetry": {
        "span_id": "1",
        "attributes": {
            "llm.request.type": "chat",
            **{f"gen_ai.prompt.{n}.role": one["role"] for n, one in enumerate(CHAT)},
            **{f"gen_ai.prompt.{n}.content": one["content"] for n, one in enumerate(CHAT)},
            "gen_ai.prompt.2.tool_calls.0.id": "c1",
            "gen_ai.prompt.2.tool_calls.0.name": "rain",
            "gen_ai.prompt.2.tool_calls.0.arguments": ARGUMENTS,
            "gen_ai.prompt.3.tool_call_id": "c1",
            **{f"llm.request.functions.0.{key}": value for key, value in RAIN.items()},
            "llm.request.functions.0.parameters": json.dumps(SCHEMA),
        },
    },
    "OpenInference": {
        "span_id": "1",
        "attributes": {
            "openinference.span.kind": "LLM",
            **{f"llm.input_messages.{n}.message.role": m["role"] for n, m in enumerate(CHAT)},
            **{f"llm.input_messages.{n}.message.content": CHAT[n]["content"] for n in (0, 2, 3)},
            "llm.input_messages.1.message.contents.0.message_content.type": "text",
            "llm.input_messages.1.message.contents.0.message_content.text": ASKED,
            "llm.input_messages.2.message.tool_calls.0.tool_call.id": "c1",
            "llm.input_messages.2.message.tool_calls.0.tool_call.function.name": "rain",
            "llm.input_messages.2.message.tool_calls.0.tool_call.function.arguments": ARGUMENTS,
            "llm.input_messages.3.message.tool_call_id": "c1",
            "llm.tools.0.tool.json_schema": json.dumps(TOOL),
        },
    },
    "LangChain's handler": generation(
        [
            *CHAT[:2],
            say("assistant", WAIT, additional_kwargs={"tool_calls": [CALL], "refusal": None}),
            *(say("rain", SAID), say("tool", TOOL)),
        ]
    ),
    "LangGraph's state": generation(
        {
            "messages": [
                ["system", RULE],
                {"type": "human", "data": {"content": ASKED, "additional_kwargs": {}}},
                {
                    "type": "ai",
                    "content": [
                        text(WAIT),
                        {"type": "tool_use", "id": "c1", "name": "rain", "input": ARGS},
                    ],
                    "tool_calls": [LANGCHAIN_CALL],
                    "response_metadata": {"stop_reason": "tool_use", "note": "not for the model"},
                },
                {"type": "tool", "content": SAID, "tool_call_id": "c1", "status": "success"},
            ],
            "tools": [TOOL],
        }
    ),
    "LangSmith": {
        "run_type": "llm",
        "extra": {"invocation_params": {"tools": [TOOL]}},
        "inputs": {
            "messages": [
                [
                    serialized("SystemMessage", content=RULE),
                    serialized("HumanMessage", content=ASKED),
                    serialized("AIMessageChunk", content=WAIT, tool_calls=[LANGCHAIN_CALL]),
                    serialized("ToolMessage", content=SAID, tool_call_id="c1"),
                ]
            ]
        },
    },
    "OpenAI's Agents SDK": generation(
        json.dumps(
            [
                say("user", ASKED),
                {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "gAAA"},
                say("assistant", [{"type": "output_text", "text": WAIT, "annotations": []}]),
                {"type": "function_call", "id": "f", "call_id": "c1", **CALL["function"]},
                {"type": "function_call_result", "callId": "c1", "output": text(SAID)},
            ]
        ),
        modelParameters={"instructions": RULE},
        **attributes({"llm.tools.0.tool.json_schema": json.dumps(TOOL)}),
    ),
    "Pydantic AI's trace": generation(
        [
            *(parts("system", otel(RULE)), *OTEL[:2]),
            parts(
                "user", {"type": "tool_call_response", "id": "c1", "name": "rain", "result": SAID}
            ),
        ],
        **attributes(
            {
                "model_request_parameters": {
                    "function_tools": [RAIN | {"parameters_json_schema": SCHEMA, "kind": "tool"}]
                }
            }
        ),
    ),
    "Pydantic AI's events": generation(
        [
            *({**one, "event.name": "gen_ai.message", "gen_ai.system": "x"} for one in CHAT[:3]),
            say("tool", SAID, id="c1", **{"gen_ai.message.index": 2}),
        ],
        toolDefinitions={"rain": json.dumps(TOOL["function"])},
    ),
    "Pydantic AI's history": {
        "model": "m",
        "tools": [TOOL],
        "messages": [
            {
                "kind": "request",
                "instructions": RULE,
                "parts": [{"part_kind": "user-prompt", "content": ASKED}],
            },
            {
                "kind": "response",
                "parts": [
                    {"part_kind": "text", "content": WAIT},
                    {"part_kind": "tool-call", "tool_name": "rain", "args": ARGUMENTS},
                ],
            },
            {
                "kind": "request",
                "instructions": RULE,
                "parts": [{"part_kind": "tool-return", "tool_name": "rain", "content": SAID}],
            },
        ],
    },
    "Vercel's AI SDK": generation(
        [
            *(CHAT[0], say("user", [text(ASKED)])),
            say(
                "assistant",
                [
                    text(WAIT),
                    {"type": "tool-call", "toolCallId": "c1", "toolName": "rain", "input": ARGS},
                ],
                providerOptions={"openai": {"itemId": "i"}},
            ),
            say(
                "tool",
                [
                    {
                        **{"type": "tool-result", "toolCallId": "c1", "toolName": "rain"},
                        "output": {"type": "text", "value": SAID},
                    }
                ],
            ),
        ],
        modelParameters={"system": "openai.responses"},
        metadata={"tools": [json.dumps({"type": "function", **RAIN, "inputSchema": SCHEMA})]},
    ),
    "Vercel's UI messages": generation(
        {
            "system": RULE,
            "tools": [TOOL],
            "messages": [
                parts("user", text(ASKED)),
                parts(
                    "assistant",
                    *({"type": "step-start"}, text(WAIT)),
                    {"type": "tool-rain", "toolCallId": "c1", "input": ARGS, "output": SAID},
                ),
            ],
        }
    ),
    "Google's ADK": generation(
        {
            "model": "m",
            "config": {
                "http_options": {"headers": {"user-agent": "adk 1"}},
                "system_instruction": RULE,
                "tools": [{"function_declarations": [TOOL["function"]]}],
            },
            "contents": GEMINI,
        }
    ),
    "Gemini": {
        "systemInstruction": {"parts": [{"text": RULE}]},
        "tools": [{"functionDeclarations": [TOOL["function"]]}],
        "contents": GEMINI,
    },
    "Bedrock": generation(
        {
            "system": [{"text": RULE}, {"cachePoint": {"type": "default"}}],
            "toolConfig": {"tools": [{"toolSpec": RAIN | {"inputSchema": {"json": SCHEMA}}}]},
            "messages": [
                say("user", [{"text": ASKED}]),
                say(
                    "assistant",
                    [
                        {"text": WAIT},
                        {"toolUse": {"toolUseId": "c1", "name": "rain", "input": ARGS}},
                    ],
                ),
                say("user", [{"toolResult": {"toolUseId": "c1", "content": [{"text": SAID}]}}]),
            ],
        }
    ),
    "LlamaIndex": generation(
        {
            "kwargs": {"tools": [TOOL]},
            "messages": [
                "ChatMessage(role=<MessageRole.SYSTEM: 'system'>, additional_kwargs={}, "
                f"blocks=[TextBlock(block_type='text', text={RULE!r})])",
                parts("user", {"block_type": "text", "text": ASKED}, key="blocks"),
                say("assistant", WAIT, additional_kwargs={"tool_calls": [CALL]}),
                say("tool", SAID, additional_kwargs={"tool_call_id": "c1"}),
            ],
        }
    ),
    "Agno": generation(
        {
            "tools": [TOOL],
            "messages": [
                " ".join(f"{key}={value!r}" for key, value in one.items())
                + " name=None metrics=Metrics(timer=<a.Timer object at 0x1>) created_at=1"
                for one in CHAT
            ],
        }
    ),
    "Semantic Kernel": generation(
        [{"role": one["role"], "gen_ai.event.content": json.dumps(one)} for one in CHAT],
        modelParameters={"tools": json.dumps([TOOL])},
    ),
    "AutoGen": generation(
        {
            "tools": [TOOL["function"]],
            "messages": [
                {"type": "SystemMessage", "content": RULE},
                {"type": "UserMessage", "content": ASKED, "source": "user"},
                {"type": "AssistantMessage", "content": [WAIT, {"id": "c1", **CALL["function"]}]},
                {
                    "type": "FunctionExecutionResultMessage",
                    "content": [{"content": SAID, "call_id": "c1", "is_error": False}],
                },
            ],
        }
    ),
    "the old function calls": generation(
        {
            "functions": [TOOL["function"]],
            "messages": [
                *CHAT[:2],
                say("assistant", WAIT, function_call=CALL["function"]),
                say("function", SAID),
            ],
        }
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_an_agents_request_reads_the_same_from_every_framework(write, shape):
    for content in (lines(SHAPES[shape]), json.dumps([SHAPES[shape]], indent=1)):
        (prompt,) = read_workload(write(content, "w"))
        # A call that was logged with no id gets one.
        assert json.loads(json.dumps(prompt.messages).replace("call_1", "c1")) == CHAT
        assert prompt.extra == {"tools": [TOOL]}


def test_an_export_as_csv_reads_like_its_json(write):
    (prompt,) = read_workload(write(table(SHAPES["OpenTelemetry in Langfuse"]), "w.csv"))
    assert (prompt.messages, prompt.extra) == (CHAT, {"tools": [TOOL]})


def test_a_collectors_file_gives_its_generations(write):
    def span(given):
        pairs = [{"key": key, "value": {"stringValue": value}} for key, value in given.items()]
        return {"spanId": "1", "startTimeUnixNano": "1767225600500000000", "attributes": pairs}

    more = {"gen_ai.request.temperature": "0.5", "gen_ai.usage.output_tokens": "9"}
    agent = OTEL_SPAN | {"gen_ai.operation.name": "invoke_agent"}
    spans = [span({"http.method": "GET"}), span(agent), span(OTEL_SPAN | more)]
    (prompt,) = read_workload(
        write(lines({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}), "w")
    )
    assert (prompt.messages, prompt.extra) == (CHAT, {"tools": [TOOL], "temperature": 0.5})
    assert (prompt.arrived_at, prompt.answer_tokens) == (1767225600.5, 9)


def test_a_whole_trace_gives_its_steps_and_not_its_question(write):
    around = generation({"prompt": ASKED}, name="ai.generateText")
    steps = [around, generation(CHAT[:2]), generation(ARGS, type="TOOL"), generation(CHAT)]
    trace = {"id": "t", "projectId": "p", "input": ASKED, "observations": steps}
    for whole in (trace, [trace], {"trace": trace}, {"trace": trace, "observations": steps}):
        assert [p.messages for p in read_workload(write(lines(whole), "w"))] == [CHAT[:2], CHAT]


PICTURE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
STEPS = [CHAT[1], say("assistant", "Thought: look."), say("assistant", "Thought: answer.")]


@pytest.mark.parametrize(
    ("given", "messages"),
    [
        ({"model": "m", "contents": ASKED}, CHAT[1:2]),
        (
            {"model": "m", "contents": [ASKED, {"text": WAIT}]},
            [say("user", [text(ASKED), text(WAIT)])],
        ),
        ({"args": [ASKED]}, CHAT[1:2]),
        ([ASKED], CHAT[1:2]),
        (OTEL[0], CHAT[1:2]),
        (json.dumps(ASKED), CHAT[1:2]),
        ('{"a": 1} as YAML', [say("user", '{"a": 1} as YAML')]),
        (STEPS, STEPS),
        (
            [*CHAT[:2], say("tool", json.dumps([CALL])), say("tool", SAID)],
            [*CHAT[:2], say("assistant", None, tool_calls=[CALL]), CHAT[3]],
        ),
        (
            [
                CHAT[1],
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": WAIT}]},
                {"type": "function_call", "call_id": "c1", **CALL["function"]},
                {"type": "function_call_output", "call_id": "c1", "output": [{"mm": 2}]},
            ],
            [
                CHAT[1],
                say("assistant", None, reasoning=WAIT, tool_calls=[CALL]),
                say("tool", '[{"mm": 2}]', tool_call_id="c1"),
            ],
        ),
        *(
            ([parts("user", image)], [say("user", PICTURE)])
            for image in (
                {"type": "blob", "modality": "image", "mime_type": "image/png", "content": "AAAA"},
                {"inlineData": {"mimeType": "image/png", "data": "AAAA"}},
                {"image": {"format": "png", "source": {"bytes": "AAAA"}}},
                {"type": "image", "source": {"media_type": "image/png", "data": "AAAA"}},
                {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
            )
        ),
    ],
)
def test_a_generations_input_is_sent_whole(write, given, messages):
    (prompt,) = read_workload(write(lines(generation(given)), "w"))
    assert prompt.messages == messages


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (generation([parts("user", {"type": "widget", "says": ASKED})]), 'a "widget" part'),
        (generation([parts("user", {"type": "text"})]), "logged without its text"),
        (generation([parts("user", otel(""))]), "every message is empty"),
        (generation([CHAT[1], say("assistant", WAIT, plan=[{"do": "rain"}])]), "input[1].plan[0]"),
        (generation([CHAT[1], say("assistant", WAIT, action="rain")]), "input[1].action"),
        (generation([CHAT[1], say("assistant", WAIT), CHAT[3]]), "call was not logged"),
        (generation([CHAT[1], {"type": "item_reference", "id": "i"}]), '"item_reference" item'),
        (generation([CHAT[1], say("critic", WAIT)]), 'the role "critic"'),
        (generation({"messages": CHAT, "memory": "She lives in Porto."}), '"memory"'),
        (generation({"messages": CHAT, "tools": [{"what": "Tells the weather."}]}), "tools.what"),
        (generation({"content": "role"}), "no known shape"),
        (generation(json.dumps(CHAT)[:43]), "cut short"),
        (generation({"call": {"messages": CHAT}, "memory": "She is in Porto."}), '"memory"'),
        (generation(None), "logged without its input"),
        (generation([say("user", "__REDACTED__")]), "redacted"),
        (generation([say("user", [{"type": "input_file", "file_id": "f"}])]), '"input_file" part'),
        ({"model": "m", "input": ASKED, "previous_response_id": "r"}, "previous_response_id"),
        ({"input": ASKED, "intermediate_steps": [[{"tool": "rain"}, 2]]}, "intermediate_steps"),
        ({"projectId": "p", "input": ASKED, "observations": ["g"]}, "Export the observations"),
    ],
)
def test_a_record_that_would_lose_text_or_a_call_is_bad(write, caplog, record, cause):
    workload = sample_workload(write(lines(record, generation(CHAT)), "w"), 9)
    assert ([prompt.messages for prompt in workload.prompts], workload.skipped) == ([CHAT], 1)
    assert "bad records are skipped: 1 of 2. At line 1" in caplog.text
    assert cause in caplog.text


def test_a_label_beside_a_message_is_no_loss(write, caplog):
    message = say("user", ASKED, country="New Zealand", toxic=False, mood="calm")
    (prompt,) = read_workload(write(lines({"conversation": [message]}), "w"))
    assert prompt.messages == CHAT[1:2]
    assert "messages.mood (1)" in caplog.text


def objects_in(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from objects_in(item)


def test_text_in_a_place_that_nobody_foresaw_is_sent_or_makes_the_record_bad(write):
    chance, new = random.Random(0), "a brand new sentence"
    shapes = [new, [new], {"novel": new}, {"type": "novel", "text": new}, [{"says": {"it": new}}]]
    keys = ["novel", "text", "content", "parts", "output", "arguments", "summary", "data", "kwargs"]
    inputs = [one["input"] for one in SHAPES.values() if not isinstance(one.get("input", ""), str)]
    outcomes = []
    for _ in range(1500):
        given = copy.deepcopy(chance.choice(inputs))
        messages = given if isinstance(given, list) else given.get("messages") or given["contents"]
        labels = [
            id(inner)
            for one in objects_in(messages)
            for key in ("response_metadata", "providerOptions", "annotations")
            if isinstance(one, dict)
            for inner in objects_in(one.get(key))
        ]
        place = chance.choice([one for one in objects_in(messages) if id(one) not in labels])
        if isinstance(place, dict):
            place[chance.choice(keys)] = copy.deepcopy(chance.choice(shapes))
        else:
            place.insert(chance.randint(0, len(place)), copy.deepcopy(chance.choice(shapes)))
        try:
            (prompt,) = read_workload(write(lines(generation(given)), "w"))
        except UsageError:
            outcomes.append("bad")
        else:
            assert new in json.dumps([prompt.messages, prompt.extra]), given
            outcomes.append("sent")
    assert min(map(outcomes.count, ("bad", "sent"))) > 100


def test_a_trace_with_any_value_in_any_place_is_read_or_skipped(write):
    chance = random.Random(0)
    odd = [None, "", "x", "²", 0, 10**400, True, [], [[]], [None], ["x"], {}, {"type": []}, CHAT]

    def spoilt(value):
        if chance.random() < 0.03:
            return chance.choice([*odd, *CHAT, TOOL])
        if isinstance(value, dict):
            return {key: spoilt(item) for key, item in value.items()}
        return list(map(spoilt, value)) if isinstance(value, list) else value

    requests = 0
    for record in SHAPES.values():
        records = [one for _ in range(100) for one in (spoilt(record), record)]
        with contextlib.suppress(UsageError):
            requests += len(read_workload(write(lines(*records), "w")))
    assert requests > 110 * len(SHAPES)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("w.csv", "Timestamp,Model,Request tokens,Response tokens\n3,small,210,31\n"),
        ("w.csv", "TIMESTAMP;ContextTokens;GeneratedTokens\n3;210;31\n"),
        ("w.jsonl", lines({"timestamp": 3, "input_length": 210, "output_length": 31})),
    ],
)
def test_a_trace_of_lengths_is_told_that_it_has_no_text(write, name, content):
    with pytest.raises(UsageError, match="lengths of requests but has no text"):
        read_workload(write(content, name))
