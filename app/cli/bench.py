"""`draftgate bench`"""

import argparse
import json
import os
from collections.abc import Sequence
from typing import Any

from app.cli.numbers import at_least
from app.errors import UsageError, printable
from app.lab.workload import built_in, load_workload


def run(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)

    import asyncio

    from app.lab.results import table

    report = asyncio.run(_measure(args))
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print(printable(f"{report['model']} at {report['url']}, workload {args.workload}"))
        print(table(report["results"]))
    return 1 if any(result["failures"] for result in report["results"]) else 0


async def _measure(args: argparse.Namespace) -> dict[str, Any]:
    from app.lab.bench import bench
    from app.lab.endpoint import Endpoint
    from app.lab.load import Load

    if args.requests is not None and args.requests < max(args.concurrency):
        raise UsageError(
            f"{args.requests} requests cannot keep {max(args.concurrency)} in flight. "
            "Raise --requests, or lower --concurrency."
        )
    prompts = load_workload(args.workload)
    key = args.api_key or os.environ.get("DRAFTGATE_API_KEY", "")
    endpoint = Endpoint(args.url, key.strip(), args.timeout)
    model = await endpoint.find_model(args.model)
    chat = args.endpoint == "chat"
    load = Load(model, prompts, args.max_tokens, args.temperature, chat, args.ignore_eos)
    requests = {level: args.requests or max(8, 4 * level) for level in args.concurrency}
    settings = ("workload", "endpoint", "max_tokens", "temperature", "ignore_eos", "repeats")
    return {
        "version": 1,
        "url": endpoint.url,
        "model": model,
        **{name: getattr(args, name) for name in settings},
        "results": await bench(endpoint, load, requests, args.repeats, args.warm_up),
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="draftgate bench", description="Measure any OpenAI-compatible server."
    )
    add, count = parser.add_argument, at_least(1, int)
    add("--url", required=True, help="the server, such as http://127.0.0.1:8000")
    add(
        "--workload",
        required=True,
        metavar="NAME|FILE",
        help=f"{', '.join(built_in())}, or a .jsonl, .json or .txt file of prompts",
    )
    add(
        "--concurrency",
        type=lambda text: [count(level) for level in text.split(",")],
        default=[1],
        metavar="N,N",
        help="requests in flight, such as 1,4,16 (default 1)",
    )
    add("--requests", type=count, metavar="N", help="in a run (default 4 x concurrency, or 8)")
    add("--max-tokens", type=count, default=128, metavar="N", help="in an answer (default 128)")
    add("--repeats", type=count, default=3, metavar="N", help="runs of each (default 3)")
    add(
        "--warm-up",
        "--warmup",
        type=at_least(0, int),
        metavar="N",
        help="short requests that are not measured (default: the concurrency)",
    )
    add("--temperature", type=at_least(0, float), default=0.0, metavar="T", help="(default 0)")
    add("--ignore-eos", action="store_true", help="always generate --max-tokens (vLLM, SGLang)")
    add("--endpoint", choices=("chat", "completions"), default="chat", help="(default chat)")
    add("--model", help="(default: the first that the server lists)")
    add("--api-key", metavar="KEY", help="(default: $DRAFTGATE_API_KEY)")
    add(
        "--timeout",
        type=at_least(0.001, float),
        default=600,
        metavar="SECONDS",
        help="silence after which a request has failed (default 600)",
    )
    add("--json", action="store_true", help="print JSON in place of the table")
    return parser
