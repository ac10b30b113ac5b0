"""Sampling options for hypothesis to mix: mostly values that are served, and some at the edges."""

from typing import Any

from hypothesis import strategies as st

from app.measure.gpu_test.offline.tiny_models import VOCABULARY
from testkit.fuzz.answers import SECRET

Values = st.SearchStrategy[Any]
_INF = float("inf")
_EDGE_NUMBERS = [
    0,
    -1,
    -0.0,
    1e-9,
    1e-46,
    5e-324,
    1 - 1e-9,
    1e38,
    1e39,
    1e308,
    _INF,
    -_INF,
    _INF * 0,
]
_EDGE_WHOLES = [0, -1, -2, 511, 512, 2**15, 2**31 - 1, 2**31, 2**63 - 1, 2**63, 2**64, -(2**63) - 1]
_EDGE_TEXTS = ["", " ", "\0", "\ud800", "é😀", "<eos>", "a" * 600]


def _mostly(usual: Values, edges: list[Any]) -> Values:
    return st.sampled_from([usual] * 7 + [st.sampled_from(edges)]).flatmap(lambda chosen: chosen)


def _number(low: float, high: float) -> Values:
    return _mostly(st.floats(low, high), _EDGE_NUMBERS)


def _whole(low: int, high: int) -> Values:
    return _mostly(st.integers(low, high), _EDGE_WHOLES)


def _some(values: Values) -> Values:
    return st.lists(values, max_size=4)


_TOKEN = _mostly(st.integers(0, len(VOCABULARY) - 1), [len(VOCABULARY), 127, 128, *_EDGE_WHOLES])
_TEXT = _mostly(st.text("abcde ", min_size=1, max_size=3), _EDGE_TEXTS)
_PROMPT = _mostly(
    st.builds(lambda word, times: SECRET + word * times, _TEXT, st.integers(0, 12)),
    [*_EDGE_TEXTS, "ab" * 250, "ab" * 255 + "a", SECRET + "\ud800"],
)
_SCHEMAS = [
    {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]},
    {"type": "integer", "minimum": 5, "maximum": 1},
    {"type": "string", "pattern": "("},
    {"enum": []},
    {"enum": ["é"]},
    {"$ref": "#"},
    {"type": "nothing"},
    {},
]
_STRUCTURES = [
    *({"json": schema} for schema in _SCHEMAS),
    *({"regex": pattern} for pattern in ("[ab]{3,9}", "a*", "", "(", "é+", r"(a)\1", "\0")),
    *({"choice": choices} for choices in (["yes", "no"], [], [""], ["é"])),
    *({"grammar": text} for text in ('root ::= "ab"+', "root ::= root", "start: A", " ")),
    {"json_object": True},
    {"json_object": False},
    {"structural_tag": "{}"},
]
_FORMATS = [
    *({"type": "json_schema", "json_schema": {"name": "a", "schema": one}} for one in _SCHEMAS),
    {"type": "json_object"},
    {"type": "text"},
]
_SWITCHES = (
    "stream echo ignore_eos include_stop_str_in_output skip_special_tokens return_token_ids "
    "spaces_between_special_tokens add_special_tokens return_tokens_as_token_ids use_beam_search"
)
_SHARED: dict[str, Values] = {
    **dict.fromkeys(_SWITCHES.split(), st.sampled_from([True, True, False])),
    "temperature": _number(0, 2),
    "top_p": _number(0.01, 1),
    "top_k": _whole(1, 200),
    "min_p": _number(0, 1),
    "seed": _whole(0, 9),
    "n": _whole(1, 4),
    "max_tokens": _mostly(_whole(1, 40), [None]),
    "min_tokens": _whole(0, 10),
    "presence_penalty": _number(-2, 2),
    "frequency_penalty": _number(-2, 2),
    "repetition_penalty": _number(0.1, 3),
    "length_penalty": _number(0, 2),
    "stop": _some(_TEXT),
    "bad_words": _some(_TEXT),
    "stop_token_ids": _some(_TOKEN),
    "allowed_token_ids": _some(_TOKEN),
    "logprob_token_ids": _some(_TOKEN),
    "logit_bias": st.dictionaries(_TOKEN.map(str), _number(-100, 100), max_size=1),
    "prompt_logprobs": _whole(0, 3),
    "truncate_prompt_tokens": _whole(1, 20),
    "priority": _whole(0, 0),
    "cache_salt": _TEXT,
    "request_id": _TEXT,
    "thinking_token_budget": _whole(0, 4),
    "structured_outputs": st.sampled_from(_STRUCTURES),
    "response_format": st.sampled_from(_FORMATS),
    "repetition_detection": st.fixed_dictionaries(
        {"max_pattern_size": _whole(1, 4), "min_count": _whole(2, 4)}
    ),
    "vllm_xargs": st.dictionaries(_TEXT, _whole(0, 1) | _TEXT, max_size=1),
}
_COMMON = ["temperature", "top_p", "top_k", "stream", "logprobs", "n"]


@st.composite
def request(draw: st.DrawFn, model: str) -> tuple[str, dict[str, Any]]:
    """A route and a body."""
    body: dict[str, Any] = {"model": model, "max_tokens": 16}
    if draw(st.booleans()):
        route, options = "/v1/completions", _SHARED | {"logprobs": _whole(0, 5)}
        body["prompt"] = draw(_PROMPT | st.lists(_PROMPT, max_size=3) | _some(_TOKEN))
    else:
        route, options = "/v1/chat/completions", _SHARED | {"logprobs": _whole(0, 5)}
        body["messages"] = [{"role": "user", "content": draw(_PROMPT)}]
    names = draw(_some(st.sampled_from(_COMMON))) + draw(_some(st.sampled_from(list(options))))
    body |= {name: draw(options[name]) for name in names}
    if "messages" in body and "logprobs" in body:
        body["logprobs"], body["top_logprobs"] = True, body["logprobs"]
    return route, body
