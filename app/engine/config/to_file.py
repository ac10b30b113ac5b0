"""Turn vLLM's flags into the options of a deployment file, with vLLM's own parser."""

import argparse
import json
from typing import Any

from ...config import Deployment
from ..compat import cli_args
from .arguments import Parser


class _Recorder(Parser):
    """Notes each flag's words, once vLLM has resolved short, dotted and abbreviated forms."""

    given: list[tuple[argparse.Action, list[str]]]

    def _get_values(self, action: argparse.Action, words: list[str]) -> Any:
        if action.option_strings:
            self.given.append((action, list(words)))
        return super()._get_values(action, words)


def flags_as_options(deployment: Deployment) -> tuple[str | None, dict[str, Any]]:
    """The model, if it stands among the flags, and the options."""
    parser = _Recorder(prog="draftgate serve")
    parser.given = []
    cli_args.make_arg_parser(parser)
    # The last word keeps vLLM's parser from reading past a dotted flag with no value.
    args = parser.parse_args([*deployment.engine_flags, "--port=0"])
    options: dict[str, Any] = {}
    for action, words in parser.given:
        flag = next(flag for flag in action.option_strings if flag.startswith("--"))
        name, values = flag[2:].replace("-", "_"), list(map(_typed, words))
        if isinstance(action, argparse.BooleanOptionalAction):
            options[name] = getattr(args, action.dest)
        elif isinstance(action, argparse._AppendAction):
            options.setdefault(name, []).extend(values)
        elif action.nargs in ("+", "*"):
            options[name] = values
        else:
            options[name] = values[0] if values else True
    del options["port"]
    return args.model_tag, options


def _typed(word: str) -> Any:
    """A number or an object, unless that would change the word: a model may be named 1.10."""
    try:
        value = json.loads(word)
    except ValueError:
        return word
    number = type(value) in (int, float) and str(value) == word
    return value if number or isinstance(value, dict) else word
