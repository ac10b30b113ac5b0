"""The options that `bench`, `tune` and `verify` have in common."""

import argparse
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..errors import UsageError
from ..measure.client.arrivals import recorded_times
from ..measure.client.spec import DEFAULT_MAX_TOKENS, require_plain_text
from ..measure.verify.cases import VerifyOptions
from ..workloads import Workload, names, sample_workload
from ..workloads.selection import Selection
from .numbers import at_least, duration, factor, moment, several

COUNT = at_least(1, int)
# A sample holds spare prompts, which take the place of those that are too long for the server.
_SPARE_PROMPTS = 256
# An open loop needs a run that is long against one answer, or its backlog shows nothing.
_OPEN_LOOP_REQUESTS, _OPEN_LOOP_SECONDS = 128, 30


def add_workload(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    add = parser.add_argument
    add(
        "--workload",
        required=default is None,
        default=default,
        metavar="NAME|PATH",
        help=f"{', '.join(names())}, a folder that `serve --record` wrote, or a file of prompts"
        + (f" (default {default})" if default else ""),
    )
    add(
        "--seed",
        type=int,
        metavar="N",
        help="the seed of the sample, and of any deployment file that is written (default 0)",
    )
    add("--in-order", action="store_true", help="take the first requests in place of a sample")
    add(
        "--key-name",
        dest="key_names",
        action="extend",
        type=lambda text: [name.strip() for name in text.split(",") if name.strip()],
        default=[],
        metavar="NAME,NAME",
        help="take only these keys' requests from a recording",
    )
    add("--since", type=moment, metavar="TIME", help="take only later requests: 6h, 2d or a date")
    add(
        "--endpoint", choices=("chat", "completions"), default="chat", help="the API (default chat)"
    )
    add(
        "--timeout",
        type=at_least(0.001, float),
        default=600,
        metavar="SECONDS",
        help="a request fails if the server is silent for this long (default 600)",
    )
    add("--json", action="store_true", help="print JSON in place of the text")


def add_load(parser: argparse.ArgumentParser, levels: Sequence[int], min_repeats: int) -> None:
    add, pace = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    pace(
        "--concurrency",
        type=several(COUNT),
        default=list(levels),
        metavar="N,N",
        help=f"requests in flight (default {','.join(map(str, levels))})",
    )
    pace(
        "--rate",
        type=several(at_least(0.001, float)),
        metavar="R,R",
        help="send this many requests a second, however many are in flight",
    )
    pace(
        "--arrivals",
        type=several(factor),
        metavar="X,X",
        help="send the requests at their recorded times, sped up by this factor",
    )
    add(
        "--requests",
        type=several(COUNT),
        metavar="N[,N]",
        help="requests in a run: one number, or one for each concurrency, rate or factor "
        "(default: 4 x concurrency and at least 8; with --rate or --arrivals "
        f"{_OPEN_LOOP_REQUESTS}, or {_OPEN_LOOP_SECONDS} s of --rate if that is more)",
    )
    add(
        "--max-tokens",
        type=COUNT,
        metavar="N",
        help=f"the most tokens in an answer (default: the record's, or {DEFAULT_MAX_TOKENS})",
    )
    repeats = at_least(min_repeats, int)
    add("--repeats", type=repeats, default=3, metavar="N", help="runs of each load (default 3)")
    add(
        "--warm-up",
        "--warmup",
        type=at_least(0, int),
        metavar="N",
        help="short requests that are not measured (default: the concurrency)",
    )
    add(
        "--temperature",
        type=at_least(0, float),
        metavar="T",
        help="the temperature of every request (default: each record's own, or 0)",
    )
    add("--ignore-eos", action="store_true", help="always generate the whole length (vLLM, SGLang)")


def add_limits(parser: argparse.ArgumentParser) -> None:
    add, limit = parser.add_argument, at_least(0.001, float)
    add("--latency-limit", type=limit, metavar="MS", help="the highest p95 TPOT to accept")
    add("--first-token-limit", type=limit, metavar="MS", help="the highest p95 TTFT to accept")


def add_verification(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--samples",
        type=at_least(VerifyOptions.samples, int),
        default=VerifyOptions.samples,
        metavar="N",
        help="samples for each check (default and minimum %(default)s); more find smaller faults",
    )
    add(
        "--tie-margin",
        type=at_least(0, float),
        default=VerifyOptions.tie_margin,
        metavar="NATS",
        help="the largest gap between logprobs that rounding may overturn (default %(default)s)",
    )
    add("--show-prompts", action="store_true", help="quote the prompts whose answers differ")
    add(
        "--start-timeout",
        type=duration,
        default=3600,
        metavar="TIME",
        help="how long to wait for an engine to become ready (default 1h)",
    )


def read_prompts(args: argparse.Namespace, count: int) -> Workload:
    """Draw `count` prompts and some spares, or with --arrivals `count` consecutive arrivals.

    A workload that does not suit the flags is refused now, not once an engine has started.
    """
    timed = bool(getattr(args, "arrivals", None))
    workload = sample_workload(
        args.workload,
        count if timed else count + _SPARE_PROMPTS,
        seed=args.seed or 0,
        in_order=args.in_order,
        contiguous=timed,
        covering=count,
        selection=selection_of(args),
    )
    if timed:
        recorded_times(workload.prompts)
    if args.endpoint == "completions":
        for prompt in workload.prompts:
            require_plain_text(prompt, args.workload)
    return workload


def selection_of(args: argparse.Namespace) -> Selection:
    return Selection(tuple(args.key_names), args.since and args.since.seconds)


def sample_json(args: argparse.Namespace, workload: Workload, used: int) -> dict[str, Any]:
    return {
        "requests": used,
        "total": workload.total,
        "skipped": workload.skipped,
        "seed": None if args.in_order else args.seed or 0,
        "description": replace(workload, prompts=workload.prompts[:used]).describe(),
    }


def open_requests_of(args: argparse.Namespace) -> dict[float, int]:
    """Return the number of requests for each --rate or factor of --arrivals, if there are any."""
    paces = args.rate or args.arrivals or []
    counts = args.requests or [
        max(_OPEN_LOOP_REQUESTS, round(_OPEN_LOOP_SECONDS * pace) if args.rate else 0)
        for pace in paces
    ]
    flag = "--rate" if args.rate else "--arrivals"
    if paces and len(counts) not in (1, len(paces)):
        raise UsageError(f"--requests takes one number, or one for each of {flag}. Match them.")
    if paces and min(counts) < 2:
        raise UsageError("A rate needs at least two requests. Raise --requests.")
    return dict(zip(paces, itertools.cycle(counts)))


def requests_of(args: argparse.Namespace) -> dict[int, int]:
    """Return the number of requests for each concurrency."""
    levels = args.concurrency
    counts = args.requests or [max(8, 4 * level) for level in levels]
    if len(counts) not in (1, len(levels)):
        raise UsageError("--requests takes one number, or one for each --concurrency. Match them.")
    requests = dict(zip(levels, itertools.cycle(counts)))
    for level, count in sorted(requests.items(), reverse=True):
        if count < level:
            raise UsageError(
                f"{count} requests cannot keep {level} in flight. "
                "Raise --requests, or lower --concurrency."
            )
    return requests
