"""`draftgate check`: judge a deployment before any weights load."""

import argparse
import dataclasses
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from drafters import releases
from drafters.fit.check import Finding, Report
from drafters.fit.platforms import PLATFORMS

from ..utils.text import printable

_VERDICTS = {
    "fails": "It does not fit.",
    "fits": "Nothing that was checked stands in its way.",
    "not checked": "Nothing is known: a checkpoint could not be read.",
}
_NOT_UNDERSTOOD = "Whether it fits is not known: Draftgate has no rules for this kind of drafter."


def run(argv: Sequence[str]) -> int:
    args, rest = _parser().parse_known_args(argv)

    from ..config import load_deployment
    from ..config.fit import fit_of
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
    if learning:
        report.findings.append(Finding("ok", "learning", str(learning)))
    if warning:
        report.findings.append(Finding("warning", "version", warning))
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
        print("\n".join(map(printable, _lines(report, summary))))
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
        "context_length": report.context_length,
        "memory": report.memory and dataclasses.asdict(report.memory),
        "findings": [dataclasses.asdict(finding) for finding in report.findings],
    }


def _lines(report: Report, summary: dict[str, Any]) -> Iterator[str]:
    lengths, memory, length = report.lengths, report.memory, report.context_length
    facts = {
        "Target": report.target,
        "Drafter": " ".join(filter(None, [report.method, report.drafter])),
        "For": f"vLLM {summary['vllm']} on {summary['platform'] or 'any hardware'}",
        "K": lengths and f"{lengths}; start with {lengths.start or 'the default of vLLM'}",
        "Context": length and f"{length:,} tokens",
    }
    if memory and memory.weights_bytes:
        cache = memory.cache_bytes_per_token
        facts["Extra memory"] = (
            f"about {_size(memory.weights_bytes)} of weights (from the {memory.weights_from}), and "
            f"{_size(cache)} of cache for each token"
            + (f" ({_size(cache * length)} for a full context)" if cache and length else "")
        )
        if cache:
            facts["KV cache"] = f"the drafter takes about {memory.cache_share:.0%} of it"
    yield from (f"{name + ':':<14}{value}" for name, value in facts.items() if value)
    yield ""
    yield from (f"{f.level:<14}{f.check}: {f.message}" for f in report.findings)
    yield ""
    yield _VERDICTS[summary["verdict"]] if report.understood or report.errors else _NOT_UNDERSTOOD
    if summary["verdict"] == "fits" and report.drafter:
        yield "Only running it shows how well it drafts: try `draftgate tune`."


def _size(size: int) -> str:
    power = min(3, max(1, (size.bit_length() - 1) // 10))
    return f"{size / 1024**power:.1f} {' KMG'[power]}iB"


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
