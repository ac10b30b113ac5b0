"""Turn a deployment into the arguments of `vllm serve`, with vLLM's own parser."""

import argparse
import json
import os
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from vllm.utils.argparse_utils import FlexibleArgumentParser

from ...config import Deployment
from ...config.refused import REFUSED, refuse_option, refuse_variables, successor
from ...config.sources.environment import VLLM_LIMITS
from ...config.sources.layer import OWN_OPTIONS, option_name
from ...errors import UsageError
from ...utils.text import suggest
from ..compat import cli_args
from ..patches.frontend.media import restrict_media
from . import cpu
from .speculative import speculative_config

DEFAULT_GRACE = 60  # vLLM's default of 0 cuts every running request.


class Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.rstrip('.')}. `draftgate serve --help=all` lists the options.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, unknown = super().parse_known_args(args, namespace)
        # Name only the flag: the words after it may be a key.
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            known = [*self.actions, *(f"--{name.replace('_', '-')}" for name in OWN_OPTIONS)]
            advice = successor(option_name(flags[0])) or suggest(
                flags[0], known, "`draftgate serve --help=all` lists the options."
            )
            raise UsageError(f"Neither Draftgate nor vLLM has the flag {flags[0]}. {advice}")
        return namespace, unknown

    @property
    def actions(self) -> dict[str, argparse.Action]:
        return dict(self._option_string_actions)


def make_parser() -> Parser:
    parser = Parser(prog="draftgate serve")
    cli_args.make_arg_parser(parser)
    return parser


def find_model(deployment: Deployment) -> str:
    return str(_parse(deployment, make_parser()).model)


def _parse(deployment: Deployment, parser: Parser) -> argparse.Namespace:
    # The port ends a list in the file's options, which would else swallow a late model name.
    words = [*_file_options(deployment, parser), f"--port={deployment.server.port}"]
    try:
        args: argparse.Namespace = parser.parse_args(
            [*words, *deployment.engine_flags],
            # argparse keeps what is already there, so None shows what the user left to us.
            argparse.Namespace(**dict.fromkeys(cpu.CHOSEN_OPTIONS), shutdown_timeout=DEFAULT_GRACE),
        )
    except IndexError as error:  # vLLM's parser reads past a dotted flag at the very end.
        raise UsageError(f"{deployment.engine_flags[-1]} needs a value. Add one.") from error

    args.model = args.model_tag or deployment.model
    if not args.model:
        raise UsageError("No model was given. Run `draftgate serve MODEL`, or use --config FILE.")
    return args


def parse_arguments(deployment: Deployment, parser: Parser) -> argparse.Namespace:
    args = _parse(deployment, parser)
    _refuse_what_we_cannot_honour(args, parser.get_default)
    args.host = deployment.server.host
    args.api_server_count = None
    args.speculative_config = speculative_config(deployment)
    restrict_media(args)
    for name, variable in VLLM_LIMITS.items():  # vLLM checks them again.
        os.environ[variable] = str(getattr(deployment.server, name))
    cpu.choose_options(args)
    for name in cpu.CHOSEN_OPTIONS:
        if getattr(args, name) is None:
            setattr(args, name, parser.get_default(name))
    return args


def _file_options(deployment: Deployment, parser: Parser) -> Iterator[str]:
    actions = parser.actions
    for key, value in deployment.engine.items():
        where = deployment.origin("engine", key)
        name, dot, rest = key.partition(".")
        flag = "--" + name.replace("_", "-")
        if flag not in actions or name in ("config", "help"):
            names = {known[2:].replace("-", "_") for known in actions if known.startswith("--")}
            names = (names | set(OWN_OPTIONS)) - {"config", "help"}
            advice = successor(name) or suggest(name, names, "Remove it.")
            raise UsageError(f"{where}: vLLM has no option {name!r} for a file. {advice}")
        try:
            if dot:
                yield f"{flag}.{rest}={_text(value)}"
            else:
                words = _words(flag, value, actions)
                # Alone first, so that a wrong value is reported with its line.
                argparse.ArgumentParser.parse_known_args(parser, words)
                yield from words
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from error


def _words(flag: str, value: Any, actions: dict[str, argparse.Action]) -> list[str]:
    action = actions[flag]
    if action.nargs == 0:
        if str(value).lower() not in ("true", "false"):
            raise UsageError(f"{flag} is a switch, and cannot be {value!r}. Write true or false.")
        if str(value).lower() == "true":
            return [flag]
        opposite = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
        return [opposite] if opposite in actions else []
    if isinstance(value, list) and action.nargs in ("+", "*"):
        return [flag, *map(_text, value)] if value else []
    if isinstance(value, list) and isinstance(action, argparse._AppendAction):
        return [f"{flag}={_text(item)}" for item in value]
    return [f"{flag}={_text(value)}"]


def _text(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list | bool) else str(value)


def _refuse_what_we_cannot_honour(args: argparse.Namespace, default: Callable[[str], Any]) -> None:
    for name in REFUSED:
        if (value := getattr(args, name, None)) != default(name):
            refuse_option(name, value)
    refuse_variables(os.environ)
