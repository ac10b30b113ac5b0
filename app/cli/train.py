"""`draftgate train`"""

import argparse
import copy
import json
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..utils.hardware import GIB
from ..utils.text import printable
from ..workloads import Workload
from .load_options import COUNT, add_workload, selection_of
from .numbers import at_least, duration
from .tuning import DEFAULT_LEVELS, add_tuning, exit_code, planner_of, sample_of, settings_of

if TYPE_CHECKING:
    from ..config import Deployment
    from ..config.own_file import OwnFile
    from ..measure.launch.launcher import Launcher
    from ..measure.tune.results import Results
    from ..training.folder import Record, TrainingFolder

logger = logging.getLogger(__name__)


def run(argv: Sequence[str]) -> int:
    args, rest = _parser().parse_known_args(argv)
    began = time.monotonic()

    from ..config.own_file import read_own_file
    from ..measure.launch.fit import require_fit
    from ..measure.tune.run import write_outputs
    from ..training import report
    from ..training.checkpoints import choose_method, with_checkpoint
    from ..training.folder import Budget, Record, TrainingFolder
    from ..training.pipeline import Pipeline
    from .under_test import read_deployment

    args.concurrency = args.concurrency or DEFAULT_LEVELS
    settings_of(args, Workload([], 0, 0, ""))  # A wrong option is refused now, not in an hour.
    base, launcher = read_deployment(rest, args)
    own_file = read_own_file(rest, os.environ)
    method = choose_method(args.method, args.start_from, base, launcher.secrets)
    folder = TrainingFolder(args.out.expanduser())
    given = vars(args) | {"model": str(base.model), "method": method, "seed": args.seed or 0}
    given |= {"chat": args.endpoint == "chat", "since": args.since and args.since.text}
    with folder.locked():
        record = folder.open(Record.model_validate({"data": given, "options": given}))
        if record.stage != "trained":
            budget = Budget(args.budget, began - record.seconds)
            cache_bytes = int(args.hidden_state_cache * GIB)
            Pipeline(record, folder, base, launcher, budget, args.processes, cache_bytes).run(
                selection_of(args)
            )
        folder.finish_training(record)
        require_fit(with_checkpoint(base, method, str(folder.checkpoint)), launcher.secrets)
        lines = [report.describe_learning(record), f"Drafter: {folder.checkpoint}"]
        results = None
        if args.no_tune:
            lines.append("To measure its speed, run the command again without --no-tune.")
        else:
            logger.info("%s Next its speed is measured on the held-out requests.", lines[0])
            results = _compare(args, record, folder, base, launcher, own_file)
            lines += [*report.describe_comparison(results, folder.checkpoint), ""]
            lines += write_outputs(results, folder, report.page(record, results, folder.checkpoint))
    document = {"training": record.model_dump(), "tuning": results and results.model_dump()}
    print(json.dumps(document, indent=2) if args.json else "\n".join(map(printable, lines)))
    return exit_code(results) if results else 0


def _compare(
    args: argparse.Namespace,
    record: "Record",
    folder: "TrainingFolder",
    base: "Deployment",
    launcher: "Launcher",
    own_file: "OwnFile",
) -> "Results":
    from ..measure.tune.candidates import CandidateSpec
    from ..measure.tune.plan import plan
    from ..measure.tune.run import tune

    args = copy.copy(args)
    # Each held-out request carries the length of its own answer.
    args.workload, args.max_tokens = str(folder.held_out), None
    args.key_names, args.since = [], None  # They have been selected already.
    workload = sample_of(args)
    planner = planner_of(args, base, launcher, workload)
    method, start_from = record.options.method, record.options.start_from
    # `tune` breaks a tie in favor of fewer details, so the new drafter wins only if it is faster.
    specs = [CandidateSpec({"method": method, "model": str(folder.checkpoint)}, details=["(new)"])]
    if start_from or method == "mtp":
        specs.append(CandidateSpec({"method": method, "model": start_from}))
    specs += [CandidateSpec(planner.own_drafter), CandidateSpec({"method": "ngram"})]
    planned = plan(planner, specs, settings_of(args, workload), own_file)
    return tune(planned, folder, launcher, workload, args.tune_budget)


def _checkpoint(name: str) -> str:
    """Make a folder's path absolute, so that the deployment can be served from anywhere."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.isdir(path) else name


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="draftgate train",
        usage="%(prog)s [the arguments of `draftgate serve`] --workload NAME|PATH --out DIR "
        "[options]",
        description="Train a drafter on a workload. Then measure it against the baseline, ngram "
        "and --from, verify the fastest, and write its deployment file. The options from --k on "
        "are those of `draftgate tune`.",
        epilog="example: draftgate train Qwen/Qwen3-8B --workload traffic --out trained",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="DIR", help="an unfinished run there resumes")
    add_workload(parser)
    add(
        "--budget",
        type=duration,
        default="20m",
        metavar="TIME",
        help="time for generating answers and training, over all resumptions (default 20m)",
    )
    add(
        "--method",
        metavar="METHOD",
        help="eagle3, dflash, dspark, mtp or draft-model (default: that of --from, or eagle3)",
    )
    add("--from", dest="start_from", type=_checkpoint, metavar="CHECKPOINT", help="fine-tune this")
    add(
        "--max-length",
        type=at_least(8, int),
        default=8192,
        metavar="N",
        help="most tokens in a prompt with its answer (default 8192)",
    )
    add(
        "--learning-rate",
        type=at_least(1e-9, float),
        metavar="RATE",
        help="the peak rate (default: by the drafter's hidden size, and lower with --from)",
    )
    add("--processes", type=COUNT, metavar="N", help="under torchrun (default: one for each GPU)")
    add(
        "--hidden-state-cache",
        type=at_least(0, float),
        default=20,
        metavar="GIB",
        help="disk space for hidden states; the rest are recomputed each epoch (default 20)",
    )
    add("--no-tune", action="store_true", help="stop once the checkpoint is written")
    add("--tune-budget", type=duration, metavar="TIME", help="for the comparison (default: none)")
    add_tuning(parser)
    return parser
