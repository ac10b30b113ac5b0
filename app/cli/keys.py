"""`draftgate keys`: make or revoke a key, or check a key file."""

import argparse
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from ..utils.text import printable

logger = logging.getLogger(__name__)


def run(argv: Sequence[str]) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    # argparse leaves over the words that follow a flag.
    if rest and (args.action != "new" or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {printable(' '.join(rest))}")
    if args.action == "new":
        args.words = [*args.words, *rest]
        _new(args)
    elif args.action == "revoke":
        _revoke(args)
    else:
        _check(args)
    return 0


def _new(args: argparse.Namespace) -> None:
    from ..keys.editing import new_key

    path = None if args.file is None else Path(args.file).expanduser()
    key, line = new_key(args.name, args.words, path)
    if path is None:
        logger.info("The first line is the key, for its user. Put the second line in the key file.")
    else:
        logger.info("Added the hash to %s. The key is not shown again.", printable(str(path)))
    if args.json:
        print(json.dumps({"version": 1, "key": key, "line": line}))
    else:
        print(key if path else f"{key}\n{line}")


def _revoke(args: argparse.Namespace) -> None:
    from ..keys.editing import revoke

    revoked, left = revoke(Path(args.file).expanduser(), args.name, args.line)
    if not left:
        logger.warning("The file holds no key now. Add one before the gateway's next start.")
    lines = [key.line for key in revoked]
    if args.json:
        print(json.dumps({"version": 1, "name": args.name, "lines": lines, "keys_left": left}))
    else:
        print(
            f"Revoked {args.name}, from line{'s' * (len(lines) > 1)} {', '.join(map(str, lines))}."
        )


def _check(args: argparse.Namespace) -> None:
    from ..keys.file import read_key_file

    file = read_key_file(args.file)
    assert file is not None
    for warning in file.warnings:
        logger.warning("%s", printable(warning))
    keys = file.keys.values()
    if args.json:
        rows = [{"line": key.line, "hashed": key.text is None, **asdict(key.terms)} for key in keys]
        print(json.dumps({"version": 1, "keys": rows, "warnings": file.warnings}))
        return
    for key in keys:
        print(f"line {key.line}: {'key' if key.text else 'hash'} {key.terms}".rstrip())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="draftgate keys", description="Make keys for `draftgate serve --api-key-file FILE`."
    )
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    new = actions.add_parser("new", help="make a key, and the line that holds its hash")
    new.add_argument("name", metavar="NAME", help="the key's name in the metrics and the log")
    new.add_argument(
        "words",
        nargs="*",
        default=[],
        metavar="WORD=VALUE",
        help="max_sequences, requests_per_minute, tokens_per_minute or priority, each with a "
        "number, or learn=off to keep the key's requests out of `serve --learn` "
        "(default: as for the keys of this name in FILE)",
    )
    new.add_argument("--file", help="add the line to this key file, and print only the key")
    check = actions.add_parser("check", help="list a key file's lines, or say what is wrong")
    check.add_argument("file", metavar="FILE")
    revoke = actions.add_parser("revoke", help="remove a name's keys from a key file")
    revoke.add_argument("name", metavar="NAME", help="`unnamed` stands for keys with no name")
    revoke.add_argument("--file", required=True, help="the key file")
    revoke.add_argument("--line", type=int, metavar="N", help="only the key on this line")
    for action in (new, check, revoke):
        action.add_argument("--json", action="store_true", help="print one JSON object")
    return parser
