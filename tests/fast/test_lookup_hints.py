"""The lookup's hints: what a request's schemas and messages give, and what they must not cost."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.speculation.lookup.draft import PREDICTION, Draft, Match, common_prefix_length
from app.speculation.lookup.hints import MAX_CHARACTERS, hints_for
from app.speculation.lookup.planning.grading import SourceCounts, StepGrades
from app.speculation.lookup.records import rows_of
from app.speculation.lookup.search import Search

CODE = 'def greet(name):\n    print("Hello,", name)\n\n    return name\n'
NUMBERED = "".join(f"{n:6}\t{line}\n" for n, line in enumerate(CODE.splitlines(), 1))
ITEM = {"properties": {"unit_price": {"type": "number"}, "size": {"enum": ["small", "large"]}}}
SCHEMA = {
    "$defs": {"item": ITEM},
    "properties": {
        "buyer_name": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "items": {"type": "array", "items": {"$ref": "#/$defs/item"}},
    },
}
TOOLS = [{"type": "function", "function": {"name": "place_order", "parameters": SCHEMA}}]


def hints(content="Hello", role="tool", render=lambda _: "", **body):
    return hints_for({"messages": [{"role": role, "content": content}], **body}, render)


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def steps(answer, hint):
    answer, hint = ([hash(t) % 2**20 for t in re.findall(r"\w+|\W", s)] for s in (answer, hint))
    search, done, count = Search([1], hint, None), 0, 0
    while done < len(answer):
        given = 1 + common_prefix_length(search.draft((), 15, [1] * 3).tokens, answer[done:])
        search.extend(answer[done : done + given])
        done, count = done + given, count + 1
    return count


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "body", [formatted(SCHEMA), {"structured_outputs": {"json": json.dumps(SCHEMA)}}]
)
def test_a_schemas_skeleton_halves_the_steps_of_its_answer(indent, body):
    order = {"buyer_name": "Ada", "items": [{"unit_price": 25, "size": "large"}]}
    answer = json.dumps(order, indent=indent)
    assert 2 * steps(answer, hints(**body)) <= steps(answer, "")


def test_tool_calls_are_written_as_the_template_writes_them_or_else_as_json():
    def render(messages):
        (call,) = messages[-1]["tool_calls"]
        return f"<function={call['function']['name']}>{[*call['function']['arguments']]}"

    assert hints(tools=TOOLS, render=render) == "<function=place_order>['buyer_name', 'items']"
    for useless in (lambda _: "no calls", lambda _: 1 / 0):
        assert '{"name": "place_order", "arguments": {"buyer_name": "x"' in hints(
            tools=TOOLS, render=useless
        )
    assert hints(tools=TOOLS, tool_choice="none") == ""


@pytest.mark.parametrize(
    "result",
    [
        NUMBERED,
        NUMBERED.replace("\t", "→"),
        NUMBERED.replace("\t", " | "),
        CODE.replace("\n", "\r\n"),
        json.dumps({"path": "a.py", "content": CODE}),
        json.dumps({"content": NUMBERED}),
        json.dumps([CODE + "and more"])[:-6],
        [{"type": "text", "text": NUMBERED}],
    ],
)
def test_a_tools_result_is_respelt_as_the_model_would_write_it(result):
    assert CODE in hints(result)
    assert json.dumps(CODE)[1:-1] in hints(result, tools=TOOLS)


@pytest.mark.parametrize("text", [CODE, "At 10: lunch.\n12: tea", '{"a": "b"}', None])
def test_text_that_the_prompt_already_has_gives_no_hint(text):
    assert hints(text, role="user") == ""


def test_a_message_that_is_no_dict_gives_no_hint():
    assert hints_for({"messages": [object()]}, str) == ""


def test_a_schema_that_refers_to_itself_and_a_huge_message_stay_within_the_limit():
    endless = {
        "properties": {str(n) * 999: {"$ref": "#"} for n in range(99)}
        | {"c": {"const": "x" * 10**6}}
    }
    assert len(hints(**formatted(endless))) == MAX_CHARACTERS / 2
    assert len(hints(NUMBERED * 10**4, tools=TOOLS)) == MAX_CHARACTERS


KEYS = st.sampled_from(
    ["type", "properties", "items", "enum", "anyOf", "$ref", "const", "#", "array"]
)
ANY_JSON = st.recursive(
    st.none() | st.integers() | KEYS, lambda one: st.lists(one) | st.dictionaries(KEYS, one)
)


@given(ANY_JSON)
def test_any_json_as_a_schema_gives_valid_json(schema):
    if text := hints(**formatted(schema)):
        json.JSONDecoder().raw_decode(text)


def test_hinted_tokens_count_as_the_lookups_and_not_as_a_predictions():
    match = Match(PREDICTION, 8, [5, 6, 7])
    draft, names = Draft((), match, 0, match), ["hinted", "predicted"]
    looped, batched = (StepGrades(SourceCounts(), 0, {"hinted"}) for _ in range(2))
    for name in names:
        looped.add(name, draft, 3, [5, 6, 9])
    rows = rows_of([draft] * 2, 4)
    batched.add_batch(rows, names, [3, 3], [[5, 6, 9]] * 2)
    for grades in (looped, batched):
        assert grades.counts.accepted == {"model": 0, "lookup": 2, "prediction": 2}
        assert grades.predicted == {"predicted": (3, 2)}
    assert np.array_equal(rows, rows_of([draft] * 2, 4))
