"""`draftgate smoke`"""

import argparse
import logging
import os
from collections.abc import Sequence

from ..errors import DraftgateError
from ..utils.text import printable
from .numbers import at_least

logger = logging.getLogger(__name__)


def run(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)

    import asyncio

    return asyncio.run(_report(args))


async def _report(args: argparse.Namespace) -> int:
    import httpx

    from ..measure.client.endpoint import Endpoint
    from ..measure.client.stream import describe_error
    from ..measure.smoke import smoke

    gateway = Endpoint(args.url, gateway_key(args.api_key))
    logger.info("Waiting for %s to be ready.", gateway.root)
    failed = False
    try:
        async for finding in smoke(gateway, args.prometheus, args.grafana, args.wait):
            print(printable(f"{finding.level:<7}{finding.name:<12}{finding.message}"), flush=True)
            failed |= finding.level == "failed"
    except httpx.HTTPError as error:
        cause = describe_error(error)
        raise DraftgateError(f"The gateway stopped answering: {cause}. Read its log.") from error
    return int(failed)


def gateway_key(given: str | None) -> str | None:
    """By default the key is from the gateway's own variables, and one with no limits if any."""
    from ..keys.file import is_hash, read_key_file

    variables = (os.environ.get(name, "").strip() for name in ("DRAFTGATE_API_KEY", "VLLM_API_KEY"))
    sendable = (key for key in variables if not is_hash(key))
    if key := next(filter(None, [(given or "").strip(), *sendable]), None):
        return key
    file = read_key_file(os.environ.get("DRAFTGATE_API_KEY_FILE", "").strip() or None)
    keys = [key for key in file.keys.values() if key.text] if file else []
    return min(keys, key=lambda key: key.terms.limited).text if keys else None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="draftgate smoke", description="Wait for a new gateway, and try it once."
    )
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="the gateway (default %(default)s)")
    add("--prometheus", metavar="URL", help="also check that this Prometheus scrapes it")
    add("--grafana", metavar="URL", help="also check that this Grafana has the dashboard")
    add("--api-key", metavar="KEY", help="(default: from the gateway's variables)")
    add(
        "--wait",
        type=at_least(0, float),
        default=3600,
        metavar="SECONDS",
        help="how long to wait for it to be ready (default 3600)",
    )
    return parser
