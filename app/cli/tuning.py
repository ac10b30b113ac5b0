"""What `tune` and `train` share: the options of a tuning run, and what they become."""

import argparse
import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from drafters import releases

from ..errors import UsageError
from ..utils.text import printable
from ..workloads import Workload
from .load_options import (
    COUNT,
    add_limits,
    add_load,
    add_verification,
    open_requests_of,
    read_prompts,
    requests_of,
)
from .numbers import several

if TYPE_CHECKING:
    from ..config import Deployment
    from ..measure.launch.launcher import Launcher
    from ..measure.tune.candidates import CandidatePlanner
    from ..measure.tune.results import Results, TuneSettings

logger = logging.getLogger(__name__)

DEFAULT_LEVELS = [1, 4, 16]
_MAX_RECORDED_LOAD = 1024


def add_tuning(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--k",
        type=several(COUNT),
        metavar="K,K",
        help="the values of K to try (default: those that `auto` moves between)",
    )
    add(
        "--objective",
        type=str.lower,
        choices=("throughput", "latency"),
        default="throughput",
        help="maximize output tokens/s, or minimize the median TPOT (default throughput)",
    )
    add_limits(parser)
    add_load(parser, levels=DEFAULT_LEVELS, min_repeats=2)
    parser.set_defaults(concurrency=None)  # `sample_of` chooses it.
    add_verification(parser)


def sample_of(args: argparse.Namespace) -> Workload:
    """With no --concurrency, this adds a busy recording's own, to fill the KV cache as far."""

    def draw() -> Workload:
        return read_prompts(args, max((open_requests_of(args) or requests_of(args)).values()))

    may_add = not (args.concurrency or args.requests or args.rate or args.arrivals)
    args.concurrency = args.concurrency or DEFAULT_LEVELS
    workload = draw()
    if (
        may_add
        and (workload.busy_load or 0) > DEFAULT_LEVELS[-1]
        and not Path(args.workload).is_fifo()
    ):
        args.concurrency = [*DEFAULT_LEVELS, min(workload.busy_load or 0, _MAX_RECORDED_LOAD)]
        logger.info(
            "The recording had up to %d requests in flight, so that is measured too.",
            args.concurrency[-1],
        )
        return draw()
    return workload


def planner_of(
    args: argparse.Namespace, base: "Deployment", launcher: "Launcher", workload: Workload
) -> "CandidatePlanner":
    from ..measure.tune.candidates import CandidatePlanner
    from ..speculation.policy import k_values_up_to

    gpu = releases.installed_platform() in ("rocm", "cuda")
    samples = any(prompt.temperature != 0 for prompt in workload.prompts)
    return CandidatePlanner(
        base,
        launcher.secrets,
        args.k,
        partial(k_values_up_to, graphs=gpu),
        gpu,
        samples if args.temperature is None else args.temperature > 0,
    )


def exit_code(results: "Results") -> int:
    assert results.recommendation is not None
    compared = any(one.competes for one in results.candidates)
    return int(results.recommendation.candidate is None or not compared)


def settings_of(args: argparse.Namespace, workload: Workload) -> "TuneSettings":
    from ..config.deployment import MAX_STEERED_TOKENS
    from ..measure.bench.holding import MIN_REQUESTS
    from ..measure.tune.plan import workload_sha256
    from ..measure.tune.results import TuneSettings

    if args.objective == "latency" and (args.latency_limit or args.first_token_limit):
        raise UsageError(
            "A latency limit applies only when the objective is throughput. "
            "Drop --objective latency, or drop the limit."
        )
    open_requests = open_requests_of(args)
    if any(count < MIN_REQUESTS for count in open_requests.values()):
        raise UsageError(
            f"It takes {MIN_REQUESTS} requests to tell whether a rate is held. Raise --requests."
        )
    if args.max_tokens == 1:
        raise UsageError("The first token is never drafted, so --max-tokens must be at least 2.")
    if max(args.k or [0]) > MAX_STEERED_TOKENS:
        raise UsageError(f"K is at most {MAX_STEERED_TOKENS}. Lower --k.")
    given = {name: value for name, value in vars(args).items() if name in TuneSettings.model_fields}
    return TuneSettings.model_validate(
        given
        | {
            "workload": printable(args.workload),
            "workload_sha256": workload_sha256(workload.prompts),
            "requests": {} if open_requests else requests_of(args),
            "open_requests": open_requests,
            "arrivals": bool(args.arrivals),
            "seed": args.seed or 0,
            "since": args.since and args.since.text,
            "since_time": args.since and args.since.seconds,
            "chat": args.endpoint == "chat",
            "latency_limit_ms": args.latency_limit,
            "first_token_limit_ms": args.first_token_limit,
        }
    )
