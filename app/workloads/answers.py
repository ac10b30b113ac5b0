"""Mark an output against a workload's answer. No generated code is ever run."""

import re
from fractions import Fraction

_LONGEST = 100
_NUMBER = re.compile(r"(?<![\d.])(?:(?<!\w)-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")
_DECORATION = re.compile(r"\\(?:left|right|[!,;$%])|\^\{?\\circ\}?|[\s$%]")


def expected_answer(value: object) -> str | None:
    """Return a short answer, or what follows GSM8K's `####`. A long one cannot be matched."""
    if not isinstance(value, str | int | float):
        return None
    answer = str(value).rpartition("####")[2].strip()
    return answer if 0 < len(answer) <= _LONGEST and "\n" not in answer else None


def is_right(output: str, answer: str) -> bool:
    """Compare the last `\\boxed{}`, or else the last number, or else the whole output."""
    given, wanted = _boxed(output), _plain(answer)
    if given is None and isinstance(wanted, Fraction):
        given = next(reversed(_NUMBER.findall(output)), None)
    return _plain(output if given is None else given) == wanted


def _boxed(output: str) -> str | None:
    _, found, rest = output.rpartition("\\boxed{")
    depth = 1
    for place, character in enumerate(rest if found else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return rest[:place]
    return None


def _plain(text: str) -> str | Fraction:
    text = re.sub(r"\\(?:text|mathrm|mbox)\{([^{}]*)\}", r"\1", text)
    text = re.sub(r"\\[dt]frac", r"\\frac", _DECORATION.sub("", text)).rstrip(".").lower()
    if len(text) <= _LONGEST and _NUMBER.fullmatch(text):
        return Fraction(text.replace(",", ""))
    return text
