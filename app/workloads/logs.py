"""What a log says about a request: where its body is, its route, and its answer's length."""

import re

from .fields import ENVELOPES, MESSAGES, QUESTIONS, Fields, first_key, integer_of, object_of, words
from .records import NoRequest

NOT_A_GENERATION = "this part of a trace is not a generation."
LENGTHS = words(
    "completion_tokens output_tokens answer_tokens output_length output_len output_usage"
)
_ANSWERS = words("usage usage_details response response_body output outputs result")
_DEEPEST = 4
_NO_TEXT = re.compile(
    r"(^a?|/)(embeddings?|moderations?|rerank|score|pooling|classify|(de)?tokenize|count_tokens"
    r"|transcriptions?|speech|images?[/_](generations?|edits?)|v1/models|health|metrics)$"
)
# Langfuse exports these beside the generations, which repeat their input.
_NOT_GENERATIONS = words("span event agent tool chain retriever evaluator embedding guardrail")


def is_export(fields: Fields) -> bool:
    """A row from Langfuse, LiteLLM or the like, most of whose columns are its own."""
    return first_key(fields, ("call_type", "trace_id", "project_id")) is not None


def may_encode_input(fields: Fields) -> bool:
    """In a request to /v1/responses, a text is the user's, even if it looks like JSON."""
    return "model" not in fields or is_export(fields) or "output" in fields


def request_layers(fields: Fields, depth: int = 0) -> list[Fields]:
    """The request first, then each object around it. Empty if there is no request."""
    own = first_key(fields, (*MESSAGES, *QUESTIONS, "test_list"))
    keys = [key for key in ENVELOPES if key in fields]
    if own is None:
        keys += [key for key in fields if key not in (*keys, *_ANSWERS)]
    elif isinstance(fields[own], dict) or (own == "input" and may_encode_input(fields)):
        keys.append(own)
    for key in keys if depth < _DEEPEST else ():
        if (inner := object_of(fields[key])) and (layers := request_layers(inner, depth + 1)):
            return [*layers, {name: value for name, value in fields.items() if name != key}]
    return [fields] if own else []


def route_of(layers: list[Fields]) -> str | None:
    """`chat`, `completions`, `responses` or `messages`. It raises if no text was asked for."""
    found = None
    for fields in layers:
        kind = str(fields.get("type", "")).lower()
        if kind in _NOT_GENERATIONS and "trace_id" in fields:
            raise NoRequest(NOT_A_GENERATION)
        for key in ("route", "url", "path", "endpoint", "call_type"):
            route = str(fields.get(key, "")).partition("?")[0].rstrip("/")
            # A data set's `url` is its source.
            if _NO_TEXT.search(route) and ("/v1/" in route or "://" not in route):
                raise NoRequest("this request generates no text.")
            if route.endswith(("/chat/completions", "/chat/completions/batch")):
                found = "chat"
            elif route.endswith(("/completions", "text_completion")):
                found = "completions"
            elif route.endswith(("/responses", "/v1/messages")):
                found = route.rpartition("/")[2]
    request = layers[0]
    if "encoding_format" in request or any("embed" in str(one.get("model")) for one in layers):
        raise NoRequest("this request generates no text.")
    if found is None and len(layers) > 1 and str(request.get("model")).startswith("claude"):
        return "messages"  # Anthropic's batches name no route.
    return found


def answer_length(fields: Fields, depth: int = 0, *, usage: bool = False) -> int | None:
    for key in (*LENGTHS, "output") if usage else LENGTHS:
        if key in fields and (length := integer_of(fields[key])) and length > 0:
            return length
    for key in (*_ANSWERS, *(["body"] if depth else [])) if depth < _DEEPEST else ():
        if key in fields:
            inner = object_of(fields[key])
            if length := answer_length(inner, depth + 1, usage=key.startswith("usage")):
                return length
    return None
