"""`draftgate gpu-test`"""

import argparse
import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import DraftgateError, UsageError
from ..workloads import Prompt, read_workload
from .numbers import at_least, duration

if TYPE_CHECKING:
    from ..measure.gpu_test.harness import Harness
    from ..measure.gpu_test.online import DeploymentUnderTest
    from ..measure.gpu_test.report import GpuTestReport

_OF_KERNELS = ("kernels", "graph", "timing")
_STAGES = (*_OF_KERNELS, "auto", "lookup", "fixed-k", "race")
_OFFLINE_STAGES = (*_OF_KERNELS, "mtp", "gemma4-mtp", "eagle3", "dflash", "dspark", "race")
_OFFLINE_SECONDS = 15 * 60
_GPU_TARGET, _CPU_TARGET, _DRAFTER = (
    f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "360M", "135M")
)


def run(argv: Sequence[str]) -> int:
    args, rest = _parser().parse_known_args(argv)
    names = _stages(args, rest)
    prompts = [] if args.offline else read_workload(args.workload or "code")

    from ..measure.gpu_test.harness import Harness
    from ..measure.gpu_test.report import GpuTestReport

    report = GpuTestReport(args.out.absolute(), ["device", *names], os.environ)
    # Under Compose these name the production deployment, which may be too large to test.
    for name in [name for name in os.environ if name.startswith("DRAFTGATE_")]:
        del os.environ[name]
    report.write()  # A path that cannot be written is refused now.
    logs = Path(tempfile.mkdtemp(prefix="draftgate-gpu-test-"))
    time_limit = args.time_limit or (_OFFLINE_SECONDS if args.offline else math.inf)
    try:
        _run_stages(Harness(report, logs, dict(os.environ), time_limit), args, rest, prompts)
    except KeyboardInterrupt:
        _finish(report, args.out)
        raise
    _finish(report, args.out)
    if report.passes:
        shutil.rmtree(logs)
    return int(not report.passes)


def _stages(args: argparse.Namespace, rest: Sequence[str]) -> list[str]:
    names = _OFFLINE_STAGES if args.offline else _STAGES
    if args.offline and (rest or args.workload):
        raise UsageError(
            "--offline makes its own checkpoints and prompts, so it takes no model, workload or "
            "flag of `serve`. Remove those, or --offline."
        )
    if other := next((name for name in args.only or () if name not in names), None):
        raise UsageError(
            f"There is no stage {other} {'with' if args.offline else 'without'} --offline. "
            f"Choose from {', '.join(names)}."
        )
    return [name for name in names if name in (args.only or names)]


def _finish(report: "GpuTestReport", shown: Path) -> None:
    report.write()
    print(*report.lines(), f"The file to attach to a bug report is {shown}.", sep="\n")


def _run_stages(
    harness: "Harness", args: argparse.Namespace, rest: list[str], prompts: list[Prompt]
) -> None:
    from ..measure.gpu_test.kernels import Kernels
    from ..measure.gpu_test.online import OnlineStages
    from ..measure.gpu_test.report import StageResult
    from ..measure.launch.launcher import run_to_end
    from ..patching.installation import require_vllm

    report, kernels = harness.report, Kernels(harness)
    run_to_end(harness.run("device", kernels.device))
    server_stages = None
    # These stages are prepared before the kernels run, so that wrong usage is refused early.
    if wanted := [name for name in report.stages if name not in ("device", *_OF_KERNELS)]:
        try:
            if args.offline:
                require_vllm()  # The offline stages import packages that come with vLLM.
                from ..measure.gpu_test.offline.stages import OfflineStages

                server_stages = OfflineStages(harness, args.turns).run
            else:
                under_test = _under_test(rest, args, report.has_gpu)
                report.redactor.hide(under_test.launcher.secrets)
                server_stages = OnlineStages(harness, under_test, prompts, args.turns).run
        except DraftgateError as error:
            if rest and isinstance(error, UsageError):
                raise
            report.stages |= dict.fromkeys(wanted, StageResult("fails", str(error)))
    run_to_end(kernels.run())
    if server_stages:
        run_to_end(server_stages())


def _under_test(rest: list[str], args: argparse.Namespace, gpu: bool) -> "DeploymentUnderTest":
    from ..config import load_deployment
    from ..config.export import with_engine
    from ..measure.gpu_test.online import DeploymentUnderTest
    from ..measure.launch.fit import require_fit
    from .under_test import read_deployment

    given = load_deployment(rest, {})
    small = not (given.model or given.drafter.model)
    if small:
        drafter = ["--spec-method=draft-model", f"--spec-model={_DRAFTER}"]
        rest = [_GPU_TARGET if gpu else _CPU_TARGET, *drafter * (not given.drafter.method), *rest]
    deployment, launcher = read_deployment(rest, args)
    if deployment.drafter.method == "none":
        raise UsageError("This deployment has no drafter. Give one, or name no model at all.")
    if small and "max_model_len" not in deployment.engine:
        deployment = with_engine(deployment, {"max_model_len": 2048})
    require_fit(deployment, launcher.secrets)
    preset = {k: v for k, v in given.environment.items() if k not in launcher.environ}
    if not gpu:
        from ..speculation import platform  # This imports vLLM.

        preset |= platform.current().variables_for_stock_vllm(launcher.environ)
    return DeploymentUnderTest(deployment, launcher, preset)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="draftgate gpu-test",
        usage="%(prog)s [the arguments of `draftgate serve`] [options]",
        description="Try the kernels, verify the output and race `vllm serve` on this machine, "
        "and write one file for a bug report. With no model named, it serves a small target "
        "and draft model. It exits 0 only if it passes.",
        epilog="example: draftgate gpu-test --preset qwen3-8b-dspark",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--out", type=Path, default="gpu-test.json", metavar="FILE", help="(default %(default)s)")
    add(
        "--offline",
        action="store_true",
        help="use no network: verify the five trained methods on tiny checkpoints that it makes, "
        "and race an 8B model with random weights",
    )
    stages = list(dict.fromkeys([*_STAGES, *_OFFLINE_STAGES]))
    add("--only", choices=stages, action="append", help="run only this stage (repeatable)")
    add("--workload", metavar="NAME|FILE", help="as for `bench` (default code)")
    add(
        "--turns",
        type=at_least(2, int),
        metavar="N",
        help="turns in the race (default 16, or 6 on a CPU, or 10 with --offline)",
    )
    add(
        "--time-limit",
        type=duration,
        metavar="TIME",
        help="for the run, of which a stage may take half (default 15m with --offline, else none)",
    )
    add(
        "--start-timeout",
        type=duration,
        default=1800,
        metavar="TIME",
        help="for an engine to become ready, without --offline (default 30m)",
    )
    parser.set_defaults(timeout=600)
    return parser
