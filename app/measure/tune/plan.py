"""Plan a tuning run: check the baseline and the candidates, and describe the machine."""

import contextlib
import datetime
import hashlib
import json
import platform
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

from drafters.releases import installed_version

from ...config.export import without_drafter
from ...config.own_file import OwnFile
from ...errors import DraftgateError, UsageError
from ...utils import hardware
from ...workloads import Prompt
from ..launch.fit import require_fit
from .candidates import CandidatePlanner, CandidateSpec
from .results import Results, TuneSettings


def plan(
    planner: CandidatePlanner,
    given: Sequence[str | CandidateSpec],
    settings: TuneSettings,
    own_file: OwnFile,
) -> Results:
    """`given` are the values of --candidate."""
    baseline = without_drafter(planner.base)
    require_fit(baseline, planner.secrets)
    candidates = planner.candidates(given)
    if not candidates:
        raise UsageError(
            "The only candidate is the baseline, which is always included. "
            "Give a --candidate with a drafter to compare with it."
        )
    if all(one.status == "unfit" for one in candidates):
        causes = "\n".join(f"{one.name}: {one.reason}" for one in candidates)
        raise DraftgateError(
            f"Every candidate fails `draftgate check`.\n{causes}\n"
            "To try them anyway, pass --skip-check."
        )
    return Results(
        began=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        hardware=hardware.describe(),
        versions=_versions(),
        settings=settings,
        baseline=baseline,
        own=planner.base,
        withheld=sorted(planner.secrets),
        own_file=own_file,
        candidates=candidates,
        stated_lookup=planner.explicit_lookup,
    )


def workload_sha256(workload: Sequence[Prompt]) -> str:
    digest = hashlib.sha256()
    for prompt in workload:
        # Whose request it was, and what load it met, do not change what is sent.
        sent = {k: v for k, v in vars(prompt).items() if k not in ("key_name", "in_flight")}
        digest.update(json.dumps(sent, default=str).encode())
    return digest.hexdigest()


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "vllm": installed_version()}
    for package in ("draftgate", "torch"):
        with contextlib.suppress(PackageNotFoundError):
            found[package] = version(package)
    return {name: number for name, number in found.items() if number}
