"""The model's request in a trace: of Langfuse, of LangSmith, or a span of OpenTelemetry."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .fields import ASKING, Fields, fold_keys, object_of, parsed, text_of, words
from .logs import NOT_A_GENERATION, request_layers
from .losses import is_prose, lost
from .messages import is_conversation
from .records import BadRecord, NoRequest, Records

# The field that marks a layer as a trace's. No field of a record has a space once it is folded.
TRACED = "in a trace"
_OF_A_SPAN = words(
    "trace_id span_id attributes gen_ai run_type observations model_parameters usage_details"
)
# Each has the names of OpenTelemetry, then of OpenLLMetry, OpenInference, Vercel and Pydantic AI.
_MESSAGES = words(
    "gen_ai.input.messages gen_ai.prompt llm.input_messages ai.prompt.messages input.value "
    "llm.prompts"
)
_TOOLS = words("gen_ai.tool.definitions llm.request.functions llm.tools ai.prompt.tools")
_MORE_TOOLS = words("model_request_parameters.function_tools model_request_parameters.output_tools")
_LENGTHS = words(
    "gen_ai.usage.output_tokens gen_ai.usage.completion_tokens llm.token_count.completion "
    "ai.usage.completionTokens"
)
_OPERATIONS = words("gen_ai.operation.name openinference.span.kind llm.request.type")
_GENERATES = re.compile(r"chat.*|(text_)?completions?|generate_content|llm|responses?", re.I)
# Vercel's SDK wraps the requests of all its steps in one span, which Langfuse calls a generation.
_AROUND_STEPS = re.compile(r"(.*:)?ai\.(generate|stream)(Text|Object)")
_START_OF_JSON = re.compile(r"""\"?[\[\s]*\{\s*\\?["']""")
_OTLP = words("resourceSpans scopeSpans spans")
_NO_INPUT = "this generation was logged without its input. Turn the capture of content on."


def spans_of(records: Records) -> Records:
    """A whole trace gives its steps. Its own input is only the question that began them."""
    for where, record in records:
        match record:
            case {"observations": [dict(), *_] as spans} | {
                "trace": {"observations": [dict(), *_] as spans}
            } if any(isinstance(span, dict) and "traceId" in span for span in spans):
                yield from _numbered(where, spans)
            case {"resourceSpans": list()}:
                yield from _numbered(where, list(_otlp_spans(record, _OTLP)))
            case _:
                yield where, record


def traced_layers(fields: Fields) -> list[Fields] | None:
    """As `request_layers`. None for a record that is no part of a trace."""
    if fields.keys().isdisjoint(_OF_A_SPAN):
        return None
    attributes = _attributes(fields)
    kind = str(fields.get("type") or fields.get("run_type") or "").lower()
    if "project_id" in fields and not kind and parsed(fields.get("observations")):
        raise BadRecord("this trace has only the ids of its steps. Export the observations.")
    has_input = "trace_id" in fields and "input" in fields
    generates = kind in ("generation", "llm") or (
        not kind and has_input and bool(object_of(fields["input"]))
    )
    if generates and (has_input or ASKING.isdisjoint(fields.keys() - {"input", "inputs"})):
        given = fields.get("input", fields.get("inputs"))
    elif "run_type" in fields and kind != "llm":
        raise NoRequest(NOT_A_GENERATION)
    elif ASKING.isdisjoint(fields) and not kind:
        operation, given = _first(attributes, _OPERATIONS), _events(fields)
        if not (operation or given or _first(attributes, _MESSAGES)):
            if "span_id" not in fields and "span_id" not in object_of(fields.get("context")):
                return None
            raise NoRequest(NOT_A_GENERATION)
        if operation and not _GENERATES.fullmatch(str(operation)):
            raise NoRequest(NOT_A_GENERATION)
    else:
        return None
    if _AROUND_STEPS.fullmatch(str(fields.get("name"))):
        raise NoRequest(NOT_A_GENERATION)
    layers = _read_input(given) or _read_input(_first(attributes, _MESSAGES))
    if not layers:
        raise lost('an "input" of no known shape') if given else BadRecord(_NO_INPUT)
    around = {key: value for key, value in fields.items() if key not in ASKING}
    return [*layers, _beside(fields, attributes), around]


def _read_input(given: Any) -> list[Fields]:
    """Empty if it is missing, or in no known shape."""
    value = parsed(given)
    if isinstance(value, str):
        if _is_cut(value):
            raise BadRecord('this "input" is cut short, or is not JSON. Log it whole, as JSON.')
        unquoted = parsed(f"[{value}]") if value.startswith('"') else None
        # Langfuse's CSV has even a plain text as JSON.
        value = unquoted[0] if isinstance(unquoted, list) and len(unquoted) == 1 else value
        return [{"prompt": value}] if value.strip() else []
    if isinstance(value, list):
        texts = all(isinstance(item, str) for item in value) and not is_conversation(value)
        return [{"contents" if texts else "input": value}] if value else []
    if not isinstance(value, dict):
        return []
    if is_conversation([value]):
        return [{"input": [value]}]
    request = fold_keys(value)
    match request:  # The arguments of a Python function, as in LlamaIndex.
        case {"args": [first, *rest]} if ASKING.isdisjoint(request):
            inner = _read_input(first)
            others = object_of(request.get("kwargs")) | ({"args": rest} if rest else {})
            return inner and [inner[0] | others, *inner[1:]]
    return request_layers(request)


def _is_cut(text: str) -> bool:
    """A prompt may begin with whole JSON and go on in words."""
    if not _START_OF_JSON.match(text):
        return False
    try:
        json.JSONDecoder().raw_decode(text)
    except ValueError:
        return True
    return False


def _events(span: Fields) -> list[Fields]:
    """Before 1.37 of its conventions, OpenTelemetry had an event for each message."""
    events = map(object_of, _listed(parsed(span.get("events"))))
    return [
        {"event.name": event["name"], **_attributes(event)}
        for event in events
        if re.fullmatch(r"gen_ai\.\w+\.message", str(event.get("name")))
    ]


def _beside(fields: Fields, attributes: Fields) -> Fields:
    """What a tracer keeps apart from the input. The input's own fields come first."""
    metadata = object_of(fields.get("metadata"))
    more = [tool for name in _MORE_TOOLS for tool in _listed(_lookup(attributes, name))]
    defined = object_of(fields.get("tool_definitions")) and parsed(fields["tool_definitions"])
    tools = (
        _listed(_first(attributes, _TOOLS))
        or more
        or list(filter(object_of, _listed(parsed(metadata.get("tools")))))
        or [{"name": name} | object_of(tool) for name, tool in (defined or {}).items()]
    )
    found = {
        TRACED: True,
        "tools": tools,
        "system_instruction": _lookup(attributes, "gen_ai.system_instructions")
        or (fields.get("system") if is_prose(str(fields.get("system"))) else None),
        "output_tokens": _first(attributes, _LENGTHS),
        "invocation_params": _lookup(attributes, "llm.invocation_parameters")
        or object_of(fields.get("extra")).get("invocation_params"),
    }
    settings = object_of(_lookup(attributes, "gen_ai.request"))
    return settings | {key: value for key, value in found.items() if value}


def _attributes(fields: Fields) -> Fields:
    """A span's own, or those that Langfuse has kept of it."""
    given = fields.get("attributes") or object_of(fields.get("metadata")).get("attributes")
    if isinstance(given := parsed(given), list):
        given = _plain({"kvlistValue": {"values": given}})
    own = {"gen_ai": fields["gen_ai"]} if "gen_ai" in fields else {}
    return (given if isinstance(given, dict) else {}) | own


def _first(attributes: Fields, names: tuple[str, ...]) -> Any:
    return next(filter(None, (_lookup(attributes, name) for name in names)), None)


def _lookup(attributes: Fields, name: str) -> Any:
    """A dotted name may be one key, a path into objects, or the start of several keys."""
    if name in attributes:
        value = parsed(attributes[name])
        return list(map(_nested, value)) if name.startswith("llm.") and _listed(value) else value
    for dot in re.finditer(r"\.", name):
        inner = parsed(attributes.get(name[: dot.start()]))
        if isinstance(inner, dict) and (found := _lookup(inner, name[dot.end() :])):
            return found
    start = f"{name}."
    return _nested({k.removeprefix(start): v for k, v in attributes.items() if k.startswith(start)})


def _nested(flat: Any) -> Any:
    """{"0.role": "user"} is [{"role": "user"}]."""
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


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _numbered(where: str, spans: list[Any]) -> Records:
    return ((f"{where}, span {number}", span) for number, span in enumerate(spans, 1))


def _otlp_spans(value: Any, path: tuple[str, ...]) -> Iterator[Any]:
    for item in _listed(value.get(path[0])) if isinstance(value, dict) else ():
        yield from _otlp_spans(item, path[1:]) if path[1:] else [item]


def _plain(value: Any) -> Any:
    """OTLP's JSON wraps each value in an object that names its type."""
    match value:
        case {"kvlistValue": {"values": list(pairs)}}:
            given = (pair for pair in pairs if isinstance(pair, dict))
            return {text_of(pair.get("key")): _plain(pair.get("value")) for pair in given}
        case {"arrayValue": dict(array)}:
            return list(map(_plain, _listed(array.get("values"))))
        case dict():
            return next(iter(value.values()), None)
    return value
