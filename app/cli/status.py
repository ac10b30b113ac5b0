"""`draftgate status`"""

import argparse
import asyncio
import json
import os
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..errors import DraftgateError
from ..utils.text import printable
from .numbers import at_least
from .smoke import gateway_key

if TYPE_CHECKING:
    from ..measure.client.endpoint import Endpoint
    from ..measure.status.report import Status
    from ..measure.status.snapshot import Snapshot

_WINDOW_SECONDS = 60


def run(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)

    from ..measure.client.endpoint import Endpoint
    from ..measure.status.report import assess
    from ..measure.status.snapshot import scrape

    gateway = Endpoint(args.url, gateway_key(args.api_key) or _metrics_key(), timeout=10)
    snapshot = asyncio.run(scrape(gateway, args.by))
    _show(assess(snapshot, gateway.root, by=args.by), args.json)
    if args.watch is not None:
        _watch(gateway, snapshot, args)
    return 0


def _metrics_key() -> str | None:
    """In the gateway's own container, this key works even if the key file holds only hashes."""
    from ..keys.metrics_key import MetricsKeyFile

    file = MetricsKeyFile.named_in(os.environ)
    return file.read() if file and file.path.exists() else None


def _watch(gateway: "Endpoint", first: "Snapshot", args: argparse.Namespace) -> None:
    from ..measure.status.report import assess
    from ..measure.status.snapshot import scrape

    earlier = deque([first], maxlen=max(1, round(_WINDOW_SECONDS / args.watch)))
    while True:
        time.sleep(args.watch)
        try:
            snapshot = asyncio.run(scrape(gateway, args.by))
        except DraftgateError as error:  # The gateway may be restarting.
            line = json.dumps({"version": 1, "error": str(error)}) if args.json else f"\n{error}"
            print(line, flush=True)
            continue
        if earlier and snapshot.restarted_since(earlier[-1]):
            earlier.clear()
        if not args.json:
            print(f"\n{time.strftime('%H:%M:%S')}")
        _show(assess(snapshot, gateway.root, earlier[0] if earlier else None, args.by), args.json)
        earlier.append(snapshot)


def _show(status: "Status", as_json: bool) -> None:
    lines = [json.dumps(status.as_json())] if as_json else map(printable, status.lines())
    print(*lines, sep="\n", flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="draftgate status",
        description="Say what a gateway runs, whether its drafter pays, and what to do next.",
    )
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="the gateway (default %(default)s)")
    add("--api-key", metavar="KEY", help="if /metrics needs one (default: the gateway's variables)")
    add(
        "--watch",
        type=at_least(0.1, float),
        nargs="?",
        const=5,
        metavar="SECONDS",
        help="repeat this often (default 5), each time for the last minute",
    )
    add(
        "--by",
        type=str.lower,
        choices=("key", "kind"),
        help="add a row for the latest requests of each key's name, or of each kind",
    )
    add("--json", action="store_true", help="one JSON object a line")
    return parser
