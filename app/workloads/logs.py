"""Find the request inside a record of a log, a batch or a trace.

A record is opened into layers: the request's own fields first, then each object around it.
The traces are those of Langfuse, LangSmith and OpenTelemetry.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from .faults import SHAPES, BadRecord, NoRequest, is_prose, lost, why_no_prompt
from .fields import (
    ENVELOPES,
    MESSAGES,
    PROMPT_FIELDS,
    QUESTIONS,
    Fields,
    first_key,
    integer_of,
    list_of,
    object_of,
    parsed,
    text_of,
    unquoted,
    words,
)
from .json_file import Rows
from .messages import is_conversation

NO_PROMPT = f"there is no prompt here. {SHAPES}"
NO_TEXT = "this request generates no text."
# The field that marks a layer as a trace's. No field of a record has a space in its name.
TRACED = "in a trace"
LENGTHS = words(
    "completion_tokens output_tokens answer_tokens output_length output_len output_usage"
)
_ANSWERS = words("usage usage_details response response_body output outputs result")
_DEEPEST = 4
_ROUTES_WITHOUT_TEXT = re.compile(
    r"(^a?|/)(embeddings?|moderations?|rerank|score|pooling|classify|(de)?tokenize|count_tokens"
    r"|transcriptions?|speech|images?[/_](generations?|edits?)|v1/models|health|metrics)$"
)
# Langfuse exports these beside the generations, which repeat their input.
_OTHER_STEPS = words("span event agent tool chain retriever evaluator embedding guardrail")
_NOT_A_GENERATION = "this part of a trace is not a generation."
_NO_INPUT = "this generation was logged without its input. Turn the capture of content on."

_SPAN_FIELDS = words(
    "trace_id span_id attributes gen_ai run_type observations model_parameters usage_details"
)
# A span's attributes, by the names of OpenTelemetry, OpenLLMetry, OpenInference and Vercel.
_SPAN_MESSAGES = words(
    "gen_ai.input.messages gen_ai.prompt llm.input_messages ai.prompt.messages input.value "
    "llm.prompts"
)
_SPAN_TOOLS = words("gen_ai.tool.definitions llm.request.functions llm.tools ai.prompt.tools")
_SPAN_LENGTHS = words(
    "gen_ai.usage.output_tokens gen_ai.usage.completion_tokens llm.token_count.completion "
    "ai.usage.completionTokens"
)
_SPAN_OPERATIONS = words("gen_ai.operation.name openinference.span.kind llm.request.type")
_PYDANTIC_AI_TOOLS = [f"model_request_parameters.{kind}_tools" for kind in ("function", "output")]
_GENERATES = re.compile(r"chat.*|(text_)?completions?|generate_content|llm|responses?", re.I)
# Vercel's SDK wraps the requests of all its steps in one span, which Langfuse calls a generation.
_AROUND_STEPS = re.compile(r"(.*:)?ai\.(generate|stream)(Text|Object)")


def split_traces(rows: Rows) -> Rows:
    """Replace a whole trace by its steps. Its own input is only the question that began them."""
    for where, record in rows:
        match record:
            case {"observations": [dict(), *_] as spans} | {
                "trace": {"observations": [dict(), *_] as spans}
            } if any(isinstance(span, dict) and "traceId" in span for span in spans):
                pass
            case {"resourceSpans": list()}:
                spans = list(_descend(record, "resourceSpans", "scopeSpans", "spans"))
            case _:
                yield where, record
                continue
        yield from ((f"{where}, span {number}", span) for number, span in enumerate(spans, 1))


def layers_of(record: object) -> list[Fields]:
    if not isinstance(record, dict):
        record = {"messages" if is_conversation(record) else "prompt": record}
    outermost = object_of(record)
    if not (layers := _traced_layers(outermost) or _request_layers(outermost)):
        route_of([outermost])  # It raises for a record that asks for no text.
        raise BadRecord(why_no_prompt(outermost, NO_PROMPT))
    return layers


def is_export(fields: Fields) -> bool:
    """Whether this is a row from Langfuse or LiteLLM, most of whose columns are the tool's own."""
    return first_key(fields, ("call_type", "trace_id", "project_id")) is not None


def may_encode_input(fields: Fields) -> bool:
    """In a request to /v1/responses, `input` is the user's text even if it looks like JSON."""
    return "model" not in fields or is_export(fields) or "output" in fields


def route_of(layers: list[Fields]) -> str | None:
    """Return `chat`, `completions`, `responses` or `messages`. Raise if no text was asked for."""
    found = None
    for fields in layers:
        if str(fields.get("type", "")).lower() in _OTHER_STEPS and "trace_id" in fields:
            raise NoRequest(_NOT_A_GENERATION)
        for key in ("route", "url", "path", "endpoint", "call_type"):
            route = str(fields.get(key, "")).partition("?")[0].rstrip("/")
            # In a data set, `url` is the page that the row came from.
            if _ROUTES_WITHOUT_TEXT.search(route) and ("/v1/" in route or "://" not in route):
                raise NoRequest(NO_TEXT)
            if route.endswith(("/chat/completions", "/chat/completions/batch")):
                found = "chat"
            elif route.endswith(("/completions", "text_completion")):
                found = "completions"
            elif route.endswith(("/responses", "/v1/messages")):
                found = route.rpartition("/")[2]
    if "encoding_format" in layers[0] or any("embed" in str(one.get("model")) for one in layers):
        raise NoRequest(NO_TEXT)
    if found is None and len(layers) > 1 and str(layers[0].get("model")).startswith("claude"):
        return "messages"  # Anthropic's batches name no route.
    return found


def answer_length(fields: Fields, depth: int = 0, *, usage: bool = False) -> int | None:
    for key in (*LENGTHS, "output") if usage else LENGTHS:
        if key in fields and (length := integer_of(fields[key])) and length > 0:
            return length
    for key in (*_ANSWERS, *(["body"] if depth else [])) if depth < _DEEPEST else ():
        inner = key in fields and object_of(fields[key])
        if inner and (length := answer_length(inner, depth + 1, usage=key.startswith("usage"))):
            return length
    return None


def _request_layers(fields: Fields, depth: int = 0) -> list[Fields]:
    """Return no layers if there is no request."""
    own = first_key(fields, (*MESSAGES, *QUESTIONS, "test_list"))
    keys = [key for key in ENVELOPES if key in fields]
    if own is None:
        keys += [key for key in fields if key not in (*keys, *_ANSWERS)]
    elif isinstance(fields[own], dict) or (own == "input" and may_encode_input(fields)):
        keys.append(own)
    for key in keys if depth < _DEEPEST else ():
        if (inner := object_of(fields[key])) and (layers := _request_layers(inner, depth + 1)):
            return [*layers, {name: value for name, value in fields.items() if name != key}]
    return [fields] if own else []


def _traced_layers(fields: Fields) -> list[Fields]:
    """Return no layers for a record that is no part of a trace."""
    if fields.keys().isdisjoint(_SPAN_FIELDS):
        return []
    attributes = _attributes(fields)
    kind = str(fields.get("type") or fields.get("run_type") or "").lower()
    if "project_id" in fields and not kind and parsed(fields.get("observations")):
        raise BadRecord("this trace has only the ids of its steps. Export the observations.")
    has_input = "trace_id" in fields and "input" in fields
    generates = kind in ("generation", "llm") if kind else has_input and object_of(fields["input"])
    if generates and (has_input or PROMPT_FIELDS.isdisjoint(fields.keys() - {"input", "inputs"})):
        given = fields.get("input", fields.get("inputs"))
    elif "run_type" in fields and kind != "llm":
        raise NoRequest(_NOT_A_GENERATION)
    elif kind or not PROMPT_FIELDS.isdisjoint(fields):
        return []
    else:
        operation, given = _lookup_any(attributes, _SPAN_OPERATIONS), _message_events(fields)
        has_request = operation or given or _lookup_any(attributes, _SPAN_MESSAGES)
        if not has_request and "span_id" not in fields | object_of(fields.get("context")):
            return []
        if not has_request or (operation and not _GENERATES.fullmatch(str(operation))):
            raise NoRequest(_NOT_A_GENERATION)
    if _AROUND_STEPS.fullmatch(str(fields.get("name"))):
        raise NoRequest(_NOT_A_GENERATION)
    if not (
        layers := _input_layers(given) or _input_layers(_lookup_any(attributes, _SPAN_MESSAGES))
    ):
        raise lost('an "input" of no known shape') if given else BadRecord(_NO_INPUT)
    around = {key: value for key, value in fields.items() if key not in PROMPT_FIELDS}
    return [*layers, _beside_input(fields, attributes), around]


def _input_layers(given: object) -> list[Fields]:
    """Return no layers if a generation's input is missing, or in no known shape."""
    value = parsed(given)
    if isinstance(value, str):
        if re.match(r"""\"?[\[\s]*\{\s*\\?["']""", value):
            try:  # A prompt may begin with whole JSON and go on in words.
                json.JSONDecoder().raw_decode(value)
            except ValueError:
                raise BadRecord(
                    'this "input" is cut short, or is not JSON. Log it whole, as JSON.'
                ) from None
        return [{"prompt": text}] if (text := unquoted(value)).strip() else []
    if isinstance(value, list):
        texts = all(isinstance(item, str) for item in value) and not is_conversation(value)
        return [{"contents" if texts else "input": value}] if value else []
    if is_conversation([value]):
        return [{"input": [value]}]
    match request := object_of(value):  # LlamaIndex logs the arguments of a Python function.
        case {"args": [first, *rest]} if PROMPT_FIELDS.isdisjoint(request):
            inner = _input_layers(first)
            others = object_of(request.get("kwargs")) | ({"args": rest} if rest else {})
            return inner and [inner[0] | others, *inner[1:]]
    return _request_layers(request)


def _message_events(span: Fields) -> list[Fields]:
    """Before version 1.37 of its conventions, OpenTelemetry had an event for each message."""
    return [
        {"event.name": event["name"], **_attributes(event)}
        for event in map(object_of, list_of(span.get("events")))
        if re.fullmatch(r"gen_ai\.\w+\.message", str(event.get("name")))
    ]


def _beside_input(fields: Fields, attributes: Fields) -> Fields:
    """Return a layer of the tools, system prompt and settings that a tracer keeps apart."""
    defined = object_of(fields.get("tool_definitions")) and parsed(fields["tool_definitions"])
    found = {
        TRACED: True,
        "tools": list_of(_lookup_any(attributes, _SPAN_TOOLS))
        or [tool for name in _PYDANTIC_AI_TOOLS for tool in list_of(_lookup(attributes, name))]
        or list(filter(object_of, list_of(object_of(fields.get("metadata")).get("tools"))))
        or [{"name": name} | object_of(tool) for name, tool in (defined or {}).items()],
        "system_instruction": _lookup(attributes, "gen_ai.system_instructions")
        or (fields.get("system") if is_prose(str(fields.get("system"))) else None),
        "output_tokens": _lookup_any(attributes, _SPAN_LENGTHS),
        "invocation_params": _lookup(attributes, "llm.invocation_parameters")
        or object_of(fields.get("extra")).get("invocation_params"),
    }
    settings = object_of(_lookup(attributes, "gen_ai.request"))
    return settings | {key: value for key, value in found.items() if value}


def _attributes(fields: Fields) -> Fields:
    """Return a span's own attributes, or those that Langfuse has kept of it."""
    given = fields.get("attributes") or object_of(fields.get("metadata")).get("attributes")
    if isinstance(given := parsed(given), list):
        given = _from_otlp({"kvlistValue": {"values": given}})
    own = {"gen_ai": fields["gen_ai"]} if "gen_ai" in fields else {}
    return (given if isinstance(given, dict) else {}) | own


def _lookup_any(attributes: Fields, names: tuple[str, ...]) -> Any:
    return next(filter(None, (_lookup(attributes, name) for name in names)), None)


def _lookup(attributes: Fields, name: str) -> Any:
    """A dotted name may be one key, a path into objects, or the start of several keys."""
    if name in attributes:
        value = parsed(attributes[name])
        return _nested(value) if name.startswith("llm.") and isinstance(value, list) else value
    for dot in re.finditer(r"\.", name):
        inner = parsed(attributes.get(name[: dot.start()]))
        if isinstance(inner, dict) and (found := _lookup(inner, name[dot.end() :])):
            return found
    start = f"{name}."
    return _nested({k.removeprefix(start): v for k, v in attributes.items() if k.startswith(start)})


def _nested(flat: object) -> Any:
    """Turn {"0.role": "user"} into [{"role": "user"}]."""
    if isinstance(flat, list):
        return list(map(_nested, flat))
    if not isinstance(flat, dict) or not any("." in key or key.isdecimal() for key in flat):
        return flat
    groups: dict[str, Fields] = {}
    for key, value in flat.items():
        head, _, rest = key.partition(".")
        groups.setdefault(head, {})[rest] = value
    tree = {head: _nested(one[""] if one.keys() == {""} else one) for head, one in groups.items()}
    return [tree[key] for key in sorted(tree, key=int)] if all(map(str.isdecimal, tree)) else tree


def _descend(value: object, key: str, *deeper: str) -> Iterator[object]:
    for item in list_of(value.get(key)) if isinstance(value, dict) else ():
        yield from _descend(item, *deeper) if deeper else [item]


def _from_otlp(value: object) -> object:
    """OTLP's JSON wraps each value in an object that names its type."""
    match value:
        case {"kvlistValue": {"values": list(pairs)}}:
            given = (pair for pair in pairs if isinstance(pair, dict))
            return {text_of(pair.get("key")): _from_otlp(pair.get("value")) for pair in given}
        case {"arrayValue": dict(array)}:
            return list(map(_from_otlp, list_of(array.get("values"))))
        case dict():
            return next(iter(value.values()), None)
    return value
