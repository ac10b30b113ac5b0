"""`draftgate swap`"""

import argparse
import asyncio
import json
import logging
import os
from collections.abc import Sequence

from ..errors import UsageError
from ..utils.text import printable

logger = logging.getLogger(__name__)


def run(argv: Sequence[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.checkpoint is not None and not args.checkpoint.strip():
        parser.error("CHECKPOINT is empty. Name a folder or a repository of the hub.")

    from ..measure.client.endpoint import Endpoint
    from ..measure.swap import swap

    gateway, key = Endpoint(args.url), _admin_key(args.admin_key)
    model = None if args.undo else _as_sent(args.checkpoint)
    if model is not None:
        logger.info("Asking %s to load %s.", gateway.root, printable(model))
    drafter = asyncio.run(swap(gateway, key, model))
    lines = [json.dumps(drafter.model_dump())] if args.json else map(printable, drafter.lines())
    print(*lines, sep="\n")
    return 0


def _as_sent(checkpoint: str) -> str:
    """The gateway has another working directory, so a local path is made absolute."""
    path = os.path.expanduser(checkpoint)
    return os.path.abspath(path) if os.path.exists(path) else checkpoint


def _admin_key(given: str | None) -> str:
    from ..config.layers import ADMIN_KEY_VARIABLE
    from ..keys.file import is_hash

    key = (given or "").strip() or os.environ.get(ADMIN_KEY_VARIABLE, "").strip()
    if not key:
        raise UsageError(
            f"A swap needs the gateway's admin key. Set {ADMIN_KEY_VARIABLE}, or pass --admin-key."
        )
    if is_hash(key):
        raise UsageError("This is the admin key's hash. Pass the key itself with --admin-key.")
    if not (key.isascii() and key.isprintable()):
        raise UsageError("The admin key holds a character that a header cannot. Copy it again.")
    return key


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="draftgate swap",
        description="Replace the weights of a running gateway's drafter, with no restart.",
        epilog="example: draftgate swap ./checkpoint --url http://127.0.0.1:8000",
    )
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "checkpoint",
        nargs="?",
        metavar="CHECKPOINT",
        help="a folder that the gateway can read, or a repository of the hub",
    )
    what.add_argument("--undo", action="store_true", help="go back to the previous weights")
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="the gateway (default %(default)s)")
    add("--admin-key", metavar="KEY", help="(default: DRAFTGATE_ADMIN_KEY)")
    add("--json", action="store_true", help="print the gateway's answer as one JSON object")
    return parser
