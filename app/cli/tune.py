"""`draftgate tune`"""

import argparse
import json
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from drafters import releases

from ..errors import UsageError
from ..lab.client.spec import DEFAULT_MAX_TOKENS
from ..lab.workloads import Workload
from ..utils.text import printable
from .load_options import (
    COUNT,
    add_limits,
    add_load,
    add_verification,
    add_workload,
    open_requests_of,
    read_prompts,
    requests_of,
)
from .numbers import duration, several

if TYPE_CHECKING:
    from ..lab.tune.results import TuneSettings

logger = logging.getLogger(__name__)


def run(argv: Sequence[str]) -> int:
    args, rest = _parser().parse_known_args(argv)

    from ..config.deployment import MAX_STEERED_TOKENS
    from ..control import choices_up_to
    from ..lab.tune.candidates import CandidatePlanner
    from ..lab.tune.folder import OutputFolder
    from ..lab.tune.plan import plan
    from ..lab.tune.run import tune, write_outputs
    from .under_test import read_deployment

    folder = OutputFolder(args.out.expanduser())
    if not args.overwrite and folder.began_unpaired():  # Its command had these defaults.
        args.in_order, args.temperature = True, args.temperature or 0.0
        args.max_tokens = args.max_tokens or DEFAULT_MAX_TOKENS
    workload = read_prompts(args, max((open_requests_of(args) or requests_of(args)).values()))
    settings = _settings(args, workload)
    if max(args.k or [0]) > MAX_STEERED_TOKENS:
        raise UsageError(f"K is at most {MAX_STEERED_TOKENS}. Lower --k.")
    base, launcher = read_deployment(rest, args)
    gpu = releases.installed_platform() in ("rocm", "cuda")
    planner = CandidatePlanner(
        base, launcher.secrets, args.k, partial(choices_up_to, graphs=gpu), gpu
    )
    planned = plan(planner, args.candidate, settings)

    with folder.locked():
        if args.overwrite and (place := folder.set_aside()):
            logger.info("The earlier files are now in %s.", printable(str(place)))
        results = tune(planned, folder, launcher, workload, args.budget)
        text = "\n".join(map(printable, write_outputs(results, folder)))
    print(json.dumps(results.model_dump(), indent=2) if args.json else text)
    assert results.recommendation is not None
    compared = any(one.competes for one in results.candidates)
    return int(results.recommendation.candidate is None or not compared)


def _settings(args: argparse.Namespace, workload: Workload) -> "TuneSettings":
    from ..lab.bench.holding import MIN_REQUESTS
    from ..lab.tune.plan import workload_sha256
    from ..lab.tune.results import TuneSettings

    if args.objective == "latency" and (args.latency_limit or args.first_token_limit):
        raise UsageError("A limit goes with the objective throughput. Drop --objective latency.")
    open_requests = open_requests_of(args)
    if any(count < MIN_REQUESTS for count in open_requests.values()):
        raise UsageError(
            f"It takes {MIN_REQUESTS} requests to tell whether a rate is held. Raise --requests."
        )
    if args.max_tokens == 1:
        raise UsageError("The first token is never drafted. Raise --max-tokens.")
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
            "chat": args.endpoint == "chat",
            "latency_limit_ms": args.latency_limit,
            "first_token_limit_ms": args.first_token_limit,
        }
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="draftgate tune",
        usage="%(prog)s [the arguments of `draftgate serve`] --workload NAME|PATH --out DIR "
        "[options]",
        description="Find the fastest drafter and K, verify its output, and write its deployment.",
        epilog="example: draftgate tune Qwen/Qwen3-8B --workload prompts.jsonl --out tuned",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="DIR", help="an unfinished run there resumes")
    add("--overwrite", action="store_true", help="set an earlier run in DIR aside, and start anew")
    add(
        "--candidate",
        action="append",
        default=[],
        metavar="METHOD[:MODEL][,OPTION=VALUE]",
        help="or a preset; it may be repeated (default: the deployment's drafter, the presets "
        "that fit, and ngram)",
    )
    add("--k", type=several(COUNT), metavar="K,K", help="(default: up to the method's ceiling)")
    add(
        "--objective",
        type=str.lower,
        choices=("throughput", "latency"),
        default="throughput",
        help="(default throughput)",
    )
    add_limits(parser)
    add("--budget", type=duration, metavar="TIME", help="finish within it, such as 45m or 2h")
    add_workload(parser)
    add_load(parser, levels=[1, 4, 16], min_repeats=2)
    add_verification(parser)
    return parser
