"""`JsonShape` against the standard parser."""

import json

from hypothesis import example, given
from hypothesis import strategies as st

from app.server.body import JsonShape

TEXT = st.text('"\\[]{}aé\x01')
VALUES = st.recursive(
    TEXT | st.integers() | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner)
)


def depth_and_items(value):
    if not isinstance(value, list | dict):
        return 0, int(isinstance(value, str))
    inner = [*value, *value.values()] if isinstance(value, dict) else value
    depths, items = zip((0, 0), *map(depth_and_items, inner), strict=True)
    return 1 + max(depths), 1 + sum(items)


@given(VALUES, st.integers(1, 9))
@example(["\\", '\\"[', {"]": [[]]}], 1)
def test_the_shape_is_that_of_the_parsed_value_wherever_the_chunks_are_cut(value, size):
    data, shape = json.dumps(value, ensure_ascii=False).encode(), JsonShape()
    for start in range(0, len(data), size):
        shape.feed(data[start : start + size])
    assert (shape.max_depth, shape.items) == depth_and_items(value)
