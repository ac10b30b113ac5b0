"""`draftgate check`: judge a deployment before any weights load."""

import argparse
import dataclasses
import json
import logging
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import drafters
from drafters import releases
from drafters.fit import parsers
from drafters.fit.check import Finding, Report
from drafters.fit.pair import Lengths
from drafters.fit.platforms import PLATFORMS

from ..utils.text import printable
from .check_text import lines

if TYPE_CHECKING:
    from ..config import Deployment


def run(argv: Sequence[str]) -> int:
    args, rest = _parser().parse_known_args(argv)

    from ..config import load_deployment
    from ..config.fit import fit_of, plan_of
    from ..config.keys import KEY_NEEDED, lacks_required_key, read_admin_key
    from ..config.refused import refuse_near_misses, refuse_without_vllm

    deployment = load_deployment(rest, os.environ)
    refuse_near_misses(deployment.engine_flags, list(vars(args)))
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    # The installed vLLM counts unless the deployment is for another release or other hardware.
    for_here = not args.vllm_version and args.platform in (None, releases.installed_platform())
    installed = releases.installed_version() if for_here else None
    version = args.vllm_version or installed or str(releases.RELEASES[-1])
    release = releases.nearest_release(version)
    warning = releases.untested(version)
    if not warning:  # The table of names does not cover an untested release.
        refuse_without_vllm(deployment, os.environ, release)
    read_admin_key(os.environ)
    learning = None
    if deployment.server.learn is not None:
        from ..learning.plan import plan_learning  # Its imports would slow every other check.

        learning = plan_learning(deployment)
    deployment = learning.checkable if learning else deployment
    fit = fit_of(deployment, release)
    report = fit.on(args.platform)
    report.run("target context", fit.target_context())
    if learning:
        report.findings.append(Finding("ok", "learning", str(learning)))
        if learning.lacks_head:
            _with_new_head(report, learning.deployment)
    if warning:
        report.findings.append(Finding("warning", "version", warning))
    else:
        report.run("parsers", parsers.findings(plan_of(deployment, release)))
    # This is only a warning, because a key is often given only to the container that serves.
    if lacks_required_key(deployment, os.environ):
        report.findings.append(Finding("warning", "access", f"`serve` would refuse. {KEY_NEEDED}"))
    if installed and not report.errors:
        from .preflight import dry_start

        # `serve` applies the rules for this machine, even if the report is for any hardware.
        report.findings.append(dry_start(deployment, fit.on(releases.installed_platform())))
    summary = _summary(report, args.platform, str(release))
    summary["trainer_memory"] = learning and learning.needs and dataclasses.asdict(learning.needs)
    if args.json:
        print(json.dumps(summary, indent=2))
    else:
        print("\n".join(map(printable, lines(report, summary))))
    return 1 if report.errors else 0


def _summary(report: Report, platform: str | None, release: str) -> dict[str, Any]:
    checked = report.read and report.understood
    return {
        "version": 1,
        "verdict": "fails" if report.errors else "fits" if checked else "not checked",
        "target": report.target,
        "drafter": report.drafter,
        "method": report.method,
        "vllm": release,
        "platform": platform,
        "speculative_tokens": report.lengths and dataclasses.asdict(report.lengths),
        **_k(report),
        "features": report.switches and {n: one._asdict() for n, one in report.switches.items()},
        "context_length": report.context_length,
        "memory": report.memory and dataclasses.asdict(report.memory),
        "findings": [dataclasses.asdict(finding) for finding in report.findings],
    }


def _k(report: Report) -> dict[str, int | str | None]:
    """The K that will run. It is None where only vLLM knows it, as for suffix."""
    setup, features = report.setup, report.features
    if setup is None or features is None or setup.method.name == "none":
        return {"num_speculative_tokens": None, "max_speculative_tokens": None}
    start = setup.settings.fixed_k or (setup.lengths.start if setup.lengths else None)
    return {
        "num_speculative_tokens": "auto" if features.auto.on else start,
        "max_speculative_tokens": features.max_k.value if start else setup.settings.max_k,
    }


def _with_new_head(report: Report, deployment: "Deployment") -> None:
    """The check ran with no drafter, because `--learn` has yet to write its head."""
    method, settings = drafters.find(deployment.drafter.method or ""), deployment.drafter.settings
    report.method, report.lengths = method.name, Lengths(method.default_tokens)
    if report.setup is not None:
        start, lengths = settings.fixed_k or method.default_tokens or 1, report.lengths
        report.settle(
            dataclasses.replace(
                report.setup, method=method, settings=settings, start_k=start, lengths=lengths
            )
        )


def _parser() -> argparse.ArgumentParser:
    def version(text: str) -> str:
        if not re.match(r"v?\d+\.\d+", text):
            raise argparse.ArgumentTypeError(f"{text!r} is not a version such as 0.36.0")
        return text

    parser = argparse.ArgumentParser(
        prog="draftgate check",
        usage="%(prog)s [the arguments of `draftgate serve`] [options]",
        description="Check that a drafter fits, and that `serve` would take these settings.",
        epilog="example: draftgate check Qwen/Qwen3-8B --spec-model z-lab/Qwen3-8B-DFlash-b16",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--platform", type=str.lower, choices=PLATFORMS, help="add the rules for this hardware")
    add(
        "--vllm-version",
        type=version,
        metavar="X.Y",
        help="check for that release, without loading vLLM (default: the one here, or the newest)",
    )
    add("--json", action="store_true", help="print JSON in place of the text")
    return parser
