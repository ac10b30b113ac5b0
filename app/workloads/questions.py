"""The text that a row of a data set asks, with its instruction, context and choices."""

from string import ascii_uppercase
from typing import Any

from .fields import QUESTIONS, Fields, parsed, text_of, words

CONTEXTS = words("context contexts retrieved_contexts passage passages document article")


def take_question(fields: Fields) -> str | None:
    """The fields that it uses are removed."""
    tests = parsed(fields.get("test_list"))
    keys = (*QUESTIONS, *(["text"] if tests else []))
    if (key := next((key for key in keys if _is_text(fields.get(key))), None)) is None:
        return None
    text: str = fields.pop(key)
    context = take_context(fields, text, also=("documents",))
    if key == "instruction":  # As Alpaca and Dolly are trained: the task comes first.
        parts = [text, *context, *_take(fields, "input", text)]
    else:
        parts = [*_take(fields, "instruction", text), *context, text, *_take(fields, "input", text)]
    for name in ("choices", "options"):
        choices = _choices(parsed(fields.get(name)))
        if 1 < len(choices) <= 26:
            del fields[name]
            parts.append("\n".join(map("{}. {}".format, ascii_uppercase, choices)))
    text = "\n\n".join(parts)
    if isinstance(tests, list):  # In MBPP, only the tests give the function's name.
        return "\n".join([text, "The code must pass these tests:", *map(str, tests)])
    if key == "problem" and "answer" in fields:  # MATH500's answers are not all numbers.
        return f"{text}\n\nPut the final answer in \\boxed{{}}."
    return text


def take_context(fields: Fields, asked: str, also: tuple[str, ...] = ()) -> list[str]:
    return [text for key in (*CONTEXTS, *also) for text in _take(fields, key, asked)]


def _choices(value: Any) -> list[Any]:
    """A list, ARC's columns, or an object by letter. A logged answer's `choices` are objects."""
    if isinstance(value, dict):
        by_letter = all(len(key) == 1 for key in value)
        value = list(value.values()) if by_letter else value.get("text")
    plain = isinstance(value, list) and all(isinstance(one, str | int | float) for one in value)
    return value if plain else []


def _take(fields: Fields, key: str, asked: str) -> list[str]:
    """Nothing that the question already quotes as whole lines."""
    if key not in fields:
        return []
    value = fields.pop(key)
    passages = parsed(value)
    if not isinstance(passages, list) or (key == "input" and isinstance(value, str)):
        passages = [value]
    texts = (text_of(passage) for passage in passages)
    return [text for text in texts if text.strip() and f"\n{text}\n" not in f"\n{asked}\n"]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())
