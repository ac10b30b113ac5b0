"""`draftgate bench` measures the throughput, TTFT and TPOT of any OpenAI-compatible server."""

import argparse
import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..measure.client.arrivals import Arrivals
from ..measure.client.spec import DEFAULT_MAX_TOKENS, LoadSpec
from ..utils.text import printable
from .load_options import (
    add_limits,
    add_load,
    add_workload,
    open_requests_of,
    read_prompts,
    requests_of,
    sample_json,
)

logger = logging.getLogger(__name__)


def run(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)

    import asyncio

    from ..measure.bench.render import lines

    report = asyncio.run(_measure(args))
    print(json.dumps(report, indent=2) if args.json else "\n".join(map(printable, lines(report))))
    return 1 if any(result["failures"] for result in report["results"]) else 0


async def _measure(args: argparse.Namespace) -> dict[str, Any]:
    from ..measure.bench.holding import Limits, highest_held
    from ..measure.bench.run import Level, bench
    from ..measure.client.context_filter import fitting
    from ..measure.client.endpoint import Endpoint

    paced = open_requests_of(args)
    requests = {} if paced else requests_of(args)
    most = max([*paced.values(), *requests.values()])
    # A closed loop draws twice as many, so that the warm-up has prompts of its own.
    count = most if paced else 2 * most
    workload = read_prompts(args, count)
    key = args.api_key or os.environ.get("DRAFTGATE_API_KEY", "")
    endpoint = Endpoint(args.url, key.strip(), args.timeout)
    model = await endpoint.find_model(args.model)
    chat = args.endpoint == "chat"
    fitted = await fitting(endpoint, model, workload.prompts, count, args.max_tokens, chat)
    # cache_salt is not in OpenAI's API, so only a server that has vLLM's counters is sent it.
    salt = "bench" if not args.in_order and await endpoint.counters() else None
    load = LoadSpec(
        model, fitted.prompts, args.max_tokens, args.temperature, chat, args.ignore_eos, salt=salt
    )
    if paced:
        levels = [Level(len(one.times), one) for one in _schedules(args, load, paced)]
    else:
        _warn_if_few_conversations(load, requests)
        levels = [Level(number, concurrency) for concurrency, number in requests.items()]
    limits = Limits(args.latency_limit, args.first_token_limit)
    results = await bench(endpoint, load, levels, args.repeats, args.warm_up, limits)

    measured = replace(load, prompts=load.prompts[:most])
    from_records, overridden = measured.fields_used()
    kind = "rate" if paced else "concurrency"
    highest = highest_held({result[kind]: result["why_not_held"] for result in results})
    return {
        "version": 1,
        "url": endpoint.url,
        "model": model,
        "workload": args.workload,
        "endpoint": args.endpoint,
        "max_tokens": args.max_tokens or DEFAULT_MAX_TOKENS,
        "temperature": args.temperature or 0.0,
        "ignore_eos": args.ignore_eos,
        "repeats": args.repeats,
        "latency_limit_ms": args.latency_limit,
        "first_token_limit_ms": args.first_token_limit,
        "cache_salt": salt is not None,
        "sample": sample_json(args, workload, len(measured.prompts)),
        "from_records": from_records,
        "overridden": overridden,
        "defaults": measured.defaults_used(),
        "too_long": fitted.too_long,
        "highest_rate_held": highest if paced else None,
        "highest_concurrency_held": None if paced else highest,
        "results": results,
    }


def _warn_if_few_conversations(load: LoadSpec, requests: Mapping[int, int]) -> None:
    for concurrency, count in requests.items():
        if (in_flight := len(load.conversations(count))) < concurrency:
            logger.warning(
                "A conversation's turns are sent one by one, so these %d requests keep only %d in "
                "flight, not %d. Raise --requests.",
                *(count, in_flight, concurrency),
            )


def _schedules(
    args: argparse.Namespace, load: LoadSpec, requests: Mapping[float, int]
) -> list[Arrivals]:
    schedules = [
        Arrivals.at_rate(load, count, pace, args.seed or 0)
        if args.rate
        else Arrivals.recorded(load.prompts[:count], pace)
        for pace, count in requests.items()
    ]
    seconds = args.repeats * sum(max(one.times) for one in schedules)
    logger.info("Sending the requests will take %s s.", f"{seconds:,.0f}")
    return schedules


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="draftgate bench", description="Measure any OpenAI-compatible server."
    )
    add = parser.add_argument
    add("--url", required=True, help="the server, such as http://127.0.0.1:8000")
    add_workload(parser)
    add_load(parser, levels=[1], min_repeats=1)
    add_limits(parser)
    add("--model", help="the model to ask for (default: the first that the server lists)")
    add("--api-key", metavar="KEY", help="the server's key (default: $DRAFTGATE_API_KEY)")
    return parser
