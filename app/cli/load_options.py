"""The options that `bench`, `tune` and `verify` have in common."""

import argparse
import itertools
from collections.abc import Sequence

from ..errors import UsageError
from ..lab.verify.cases import VerifyOptions
from ..lab.workloads import Prompt, names, read_workload
from .numbers import at_least, duration, several

COUNT = at_least(1, int)


def add_workload(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    add = parser.add_argument
    add(
        "--workload",
        required=default is None,
        default=default,
        metavar="NAME|FILE",
        help=f"{', '.join(names())}, or a .txt, .jsonl, .json, .csv or .parquet file of prompts"
        + (f" (default {default})" if default else ""),
    )
    add("--endpoint", choices=("chat", "completions"), default="chat", help="(default chat)")
    add(
        "--timeout",
        type=at_least(0.001, float),
        default=600,
        metavar="SECONDS",
        help="silence after which a request has failed (default 600)",
    )
    add("--json", action="store_true", help="print JSON in place of the text")


def add_load(parser: argparse.ArgumentParser, levels: Sequence[int], min_repeats: int) -> None:
    add = parser.add_argument
    add(
        "--concurrency",
        type=several(COUNT),
        default=list(levels),
        metavar="N,N",
        help=f"requests in flight (default {','.join(map(str, levels))})",
    )
    add(
        "--requests",
        type=several(COUNT),
        metavar="N[,N]",
        help="in a run, or one number for each concurrency (default 4 x concurrency, or 8)",
    )
    add("--max-tokens", type=COUNT, default=128, metavar="N", help="in an answer (default 128)")
    repeats = at_least(min_repeats, int)
    add("--repeats", type=repeats, default=3, metavar="N", help="runs of each (default 3)")
    add(
        "--warm-up",
        "--warmup",
        type=at_least(0, int),
        metavar="N",
        help="short requests that are not measured (default: the concurrency)",
    )
    add("--temperature", type=at_least(0, float), default=0.0, metavar="T", help="(default 0)")
    add("--ignore-eos", action="store_true", help="always generate --max-tokens (vLLM, SGLang)")


def add_verification(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--samples",
        type=at_least(VerifyOptions.samples, int),
        default=VerifyOptions.samples,
        metavar="N",
        help="for each sampled check; more find smaller faults (default %(default)s)",
    )
    add(
        "--tie-margin",
        type=at_least(0, float),
        default=VerifyOptions.tie_margin,
        metavar="NATS",
        help="the widest margin that rounding may overturn (default %(default)s)",
    )
    add("--show-prompts", action="store_true", help="quote the prompts whose answers differ")
    add(
        "--start-timeout",
        type=duration,
        default=3600,
        metavar="TIME",
        help="for an engine to become ready (default 1h)",
    )


def read_prompts(args: argparse.Namespace) -> list[Prompt]:
    """One that does not suit the endpoint is refused now, not once an engine has started."""
    prompts = read_workload(args.workload)
    if args.endpoint == "completions":
        for prompt in prompts:
            if len(prompt.messages) > 1 or not isinstance(prompt.messages[0].get("content"), str):
                raise UsageError(
                    f"{args.workload}, {prompt.where}: this is a conversation, and "
                    "/v1/completions takes plain text. Use --endpoint chat."
                )
    return prompts


def requests_of(args: argparse.Namespace) -> dict[int, int]:
    """The number of requests for each concurrency."""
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
