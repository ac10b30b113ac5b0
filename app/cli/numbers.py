"""Numbers on the command line."""

import argparse
import math
from collections.abc import Callable


def at_least(least: float, kind: type[int] | type[float]) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if least <= (value := kind(text)) < math.inf:
                return value
        except ValueError:
            pass
        number = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {number} of at least {least}")

    return convert
