"""`draftgate tune`"""

import argparse
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from ..utils.text import printable
from .load_options import add_workload
from .numbers import duration
from .tuning import add_tuning, exit_code, planner_of, sample_of, settings_of

logger = logging.getLogger(__name__)


def run(argv: Sequence[str]) -> int:
    args, rest = _parser().parse_known_args(argv)

    from ..config.own_file import read_own_file
    from ..measure.tune.folder import OutputFolder
    from ..measure.tune.migration import earlier_defaults
    from ..measure.tune.plan import plan
    from ..measure.tune.run import tune, write_outputs
    from .under_test import read_deployment

    folder = OutputFolder(args.out.expanduser())
    saved = None if args.overwrite else folder.saved()
    if defaults := earlier_defaults(saved):
        args, rest = _parser().parse_known_args(argv, argparse.Namespace(**defaults))
    if saved and args.since and args.since.text == saved.settings.since:
        # A time such as 6h goes on meaning what it did when the run began.
        args.since = args.since._replace(seconds=saved.settings.since_time)
    workload = sample_of(args)
    settings = settings_of(args, workload)
    base, launcher = read_deployment(rest, args)
    own_file = read_own_file(rest, os.environ)
    planned = plan(planner_of(args, base, launcher, workload), args.candidate, settings, own_file)

    with folder.locked():
        if args.overwrite and (place := folder.set_aside()):
            logger.info("The earlier files are now in %s.", printable(str(place)))
        results = tune(planned, folder, launcher, workload, args.budget)
        text = "\n".join(map(printable, write_outputs(results, folder)))
    print(json.dumps(results.model_dump(), indent=2) if args.json else text)
    return exit_code(results)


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
    add("--out", required=True, type=Path, metavar="DIR", help="resumes an unfinished run")
    add("--overwrite", action="store_true", help="set an earlier run in DIR aside, and start anew")
    add(
        "--candidate",
        action="append",
        default=[],
        metavar="METHOD[:MODEL][,OPTION=VALUE]",
        help="a drafter to try, or a preset's name; repeat it for each (default: the "
        "deployment's drafter, the presets that fit, and ngram)",
    )
    add(
        "--budget",
        type=duration,
        metavar="TIME",
        help="the time to finish in, such as 45m. Run it again to measure what that left out",
    )
    add_workload(parser)
    add_tuning(parser)
    return parser
