"""A tuning run before any engine has started: the machine, the baseline and the candidates."""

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
        raise UsageError("No drafter is always measured. Give a --candidate to compare it with.")
    if all(one.status == "unfit" for one in candidates):
        causes = "\n".join(f"{one.name}: {one.reason}" for one in candidates)
        raise DraftgateError(f"No candidate fits.\n{causes}\nIf that is wrong, pass --skip-check.")
    return Results(
        began=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        hardware=hardware.describe(),
        versions=_versions(),
        settings=settings,
        baseline=baseline,
        withheld=sorted(planner.secrets),
        own_file=own_file,
        candidates=candidates,
        stated_lookup=planner.stated_lookup,
    )


def workload_sha256(workload: Sequence[Prompt]) -> str:
    digest = hashlib.sha256()
    for prompt in workload:
        digest.update(json.dumps(vars(prompt), default=str).encode())
    return digest.hexdigest()


def _versions() -> dict[str, str]:
    found = {
        "python": platform.python_version(),
        "draftgate": _version_of("draftgate"),
        "vllm": installed_version(),
        "torch": _version_of("torch"),
    }
    return {name: number for name, number in found.items() if number}


def _version_of(package: str) -> str | None:
    with contextlib.suppress(PackageNotFoundError):
        return version(package)
    return None
