"""`draftgate bench`"""

import argparse
import json
import os
from collections.abc import Sequence
from typing import Any

from ..utils.text import printable
from .load_options import add_load, add_workload, read_prompts, requests_of


def run(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)

    import asyncio

    from ..lab.bench.results import table
    from ..lab.client.context_filter import describe_too_long

    report = asyncio.run(_measure(args))
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print(printable(f"{report['model']} at {report['url']}, workload {args.workload}"))
        print(table(report["results"]))
        if report["too_long"]:
            print(describe_too_long(report["too_long"]))
    return 1 if any(result["failures"] for result in report["results"]) else 0


async def _measure(args: argparse.Namespace) -> dict[str, Any]:
    from ..lab.bench.run import bench
    from ..lab.client.context_filter import fitting
    from ..lab.client.endpoint import Endpoint
    from ..lab.client.load import LoadSpec

    requests = requests_of(args)
    prompts = read_prompts(args)
    key = args.api_key or os.environ.get("DRAFTGATE_API_KEY", "")
    endpoint = Endpoint(args.url, key.strip(), args.timeout)
    model = await endpoint.find_model(args.model)
    chat = args.endpoint == "chat"
    # Twice as many, so that the warm-up has prompts of its own.
    count = 2 * max(requests.values())
    fitted = await fitting(endpoint, model, prompts, count, args.max_tokens, chat)
    options = {"temperature": args.temperature, "chat": chat, "ignore_eos": args.ignore_eos}
    load = LoadSpec.of(model, fitted.prompts, args.max_tokens, **options)
    settings = ("workload", "endpoint", "max_tokens", "temperature", "ignore_eos", "repeats")
    return {
        "version": 1,
        "url": endpoint.url,
        "model": model,
        **{name: getattr(args, name) for name in settings},
        "too_long": fitted.too_long,
        "results": await bench(endpoint, load, requests, args.repeats, args.warm_up),
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="draftgate bench", description="Measure any OpenAI-compatible server."
    )
    add = parser.add_argument
    add("--url", required=True, help="the server, such as http://127.0.0.1:8000")
    add_workload(parser)
    add_load(parser, levels=[1], min_repeats=1)
    add("--model", help="(default: the first that the server lists)")
    add("--api-key", metavar="KEY", help="(default: $DRAFTGATE_API_KEY)")
    return parser
