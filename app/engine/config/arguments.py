"""Turn a deployment into the arguments of `vllm serve`, with vLLM's own parser."""

import argparse
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

from vllm.utils.argparse_utils import FlexibleArgumentParser

from ... import defaults
from ...config import Deployment
from ...config.flags import options_of, read_flags
from ...config.layers import flag_of
from ...config.refused import LIST_OPTIONS, refuse_unknown_options, refuse_unsupported, unknown_flag
from ...errors import UsageError
from ...patching.compat import RELEASE, cli_args
from ...speculation.config.drafter import speculative_config


class Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.rstrip('.')}. {LIST_OPTIONS}")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, unknown = super().parse_known_args(args, namespace)
        # Name only the flag: the words after it may be a key.
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            raise unknown_flag(flags[0], self.actions, RELEASE)
        return namespace, unknown

    @property
    def actions(self) -> dict[str, argparse.Action]:
        return dict(self._option_string_actions)


def make_parser() -> Parser:
    parser = Parser(prog="draftgate serve")
    cli_args.make_arg_parser(parser)
    parser.set_defaults(shutdown_timeout=defaults.SHUTDOWN_TIMEOUT)
    return parser


def parse_arguments(deployment: Deployment, parser: Parser) -> argparse.Namespace:
    """Parse the file's options and the flags, without changing the state of this process."""
    refuse_unknown_options(deployment, parser.actions, RELEASE)
    # The port comes last, so that a list among the file's options cannot swallow the next word.
    words = [*_file_options(deployment, parser), f"--port={deployment.server.port}"]
    try:
        args: argparse.Namespace = parser.parse_args([*words, *deployment.engine_flags])
    except IndexError as error:  # vLLM's parser reads past a dotted flag at the very end.
        raise UsageError(f"{deployment.engine_flags[-1]} needs a value. Add one.") from error
    # The model is among vLLM's flags only if it follows one that is newer than our table.
    args.model = args.model_tag or deployment.model
    if not args.model:
        raise UsageError("No model was given. Run `draftgate serve MODEL`, or use --config FILE.")
    refuse_unsupported(deployment, os.environ, RELEASE)
    args.host = deployment.server.host
    args.api_server_count = None
    args.speculative_config = speculative_config(deployment)
    return args


def flags_as_options(deployment: Deployment) -> tuple[str | None, dict[str, Any]]:
    """Turn vLLM's flags into a file's `engine` section, for `tune` and `verify`.

    The model is returned too, if it follows a flag that only the installed vLLM knows.
    """
    # Parsing now reports a wrong value before any engine starts. The last word keeps vLLM's parser
    # from reading past a dotted flag that has no value.
    model = make_parser().parse_args([*deployment.engine_flags, "--port=0"]).model_tag
    flags = (
        flag if flag.row else replace(flag, values=tuple(v for v in flag.values if v != model))
        for flag in read_flags(deployment.engine_flags, RELEASE)
    )
    return model, options_of(flags)


def _file_options(deployment: Deployment, parser: Parser) -> Iterator[str]:
    actions = parser.actions
    for key, value in deployment.engine.items():
        name, dot, path = key.partition(".")
        if dot:
            yield f"{flag_of(name)}.{path}={_text(value)}"
            continue
        try:
            words = _words(flag_of(name), value, actions)
            # Each option is parsed alone first, so that a wrong value is reported with its line.
            argparse.ArgumentParser.parse_known_args(parser, words)
        except UsageError as error:
            raise UsageError(f"{deployment.origin('engine', key)}: {error}") from error
        yield from words


def _words(flag: str, value: Any, actions: dict[str, argparse.Action]) -> list[str]:
    action = actions[flag]
    if action.nargs == 0:
        if str(value).lower() not in ("true", "false"):
            raise UsageError(f"{flag} is a switch, and cannot be {value!r}. Write true or false.")
        if str(value).lower() == "true":
            return [flag]
        opposite = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
        return [opposite] if opposite in actions else []
    if value is True and action.nargs == "?":  # A bare --hf-token means the stored token.
        return [flag]
    if isinstance(value, list) and action.nargs in ("+", "*"):
        return [flag, *map(_text, value)] if value else []
    if isinstance(value, list) and isinstance(action, argparse._AppendAction):
        return [f"{flag}={_text(item)}" for item in value]
    return [f"{flag}={_text(value)}"]


def _text(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list | bool) else str(value)
