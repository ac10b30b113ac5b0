"""Choose the command, and show its errors."""

import argparse
import atexit
import contextlib
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from .. import PACKAGE
from ..errors import INTERRUPTED, DraftgateError, UsageError

COMMANDS = {
    "serve": "serve a model, with a drafter, behind an OpenAI-compatible API",
    "check": "check that a drafter fits its target, before any weights load",
    "presets": "list whole deployments, with any published speed-ups",
    "bench": "measure any OpenAI-compatible server",
    "tune": "find the fastest drafter and K for your prompts and hardware",
    "train": "train a drafter on your traffic, and measure whether it pays",
    "verify": "check that a drafter leaves the output alone",
    "status": "say whether a running gateway's drafter pays, and what to do next",
    "swap": "replace a running gateway's drafter, or go back",
    "keys": "make or revoke a named key, or check a key file",
    "smoke": "wait for a new gateway, and try it once",
    "gpu-test": "try a new machine, and write one file for a bug report",
}


def entry_point() -> NoReturn:
    """The installed command. Python's own teardown is skipped once every exit hook has run.

    With vLLM loaded it takes seconds, and Triton prints a page of leak reports after our output.
    """
    code: int | None = None

    def leave() -> None:
        if code is not None:
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(code)

    atexit.register(leave)  # The first to be registered is the last to run.
    code = main()
    sys.exit(code)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    command = _parser().parse_args(argv[:1]).command
    _log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model's name may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        module = importlib.import_module(f".{command.replace('-', '_')}", __package__)
        code: int = module.run(argv[1:])
        sys.stdout.flush()
    except DraftgateError as error:
        print(f"draftgate {command}: {error}", file=sys.stderr)
        return error.exit_code
    except RecursionError:  # Python's JSON reader has no other limit, and vLLM's parser uses it.
        cause = "a file or an option is nested too deeply to be read. Flatten it."
        print(f"draftgate {command}: {cause}", file=sys.stderr)
        return UsageError.exit_code
    except KeyboardInterrupt:
        print(f"draftgate {command}: interrupted.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # As in `draftgate ... | head`. Python flushes again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="draftgate",
        description="An OpenAI-compatible gateway for speculative decoding on vLLM.",
        epilog="`draftgate COMMAND --help` describes a command.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('draftgate')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _log_to_stderr() -> None:
    logger = logging.getLogger(PACKAGE)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("draftgate: %(message)s"))
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
