"""The folder that `--out` names. No file in it is replaced unless the user asks for that."""

import contextlib
import fcntl
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...config.export import document_of
from ...errors import UsageError
from ...utils.files import read_text, write_text
from . import migration
from .results import VERSION, Results

RESULTS, DEPLOYMENT, TABLE, REPORT = "results.json", "deployment.yaml", "results.csv", "report.html"
OUTPUTS, _LOGS = (DEPLOYMENT, TABLE, REPORT), "logs"
_HINT = "Choose another --out, or pass --overwrite."


@dataclass(frozen=True)
class OutputFolder:
    path: Path
    # The advice for a user whose folder holds another run.
    hint: str = _HINT
    budget_flag: str = "--budget"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with _making(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
            os.stat(f"{self.path}/.")  # This fails for a folder that may be read but not entered.
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise UsageError(
                    f"Another command is using {self.path}. Wait, or choose another --out."
                ) from error
            except OSError:
                pass  # Some network file systems have no such lock.
            yield
        finally:
            os.close(descriptor)

    def set_aside(self, names: Sequence[str] = (RESULTS, *OUTPUTS, _LOGS)) -> Path | None:
        """Move an earlier run's files into a folder of their own, and return its path."""
        names = [n for n in names if (self.path / n).exists()]
        if not names:
            return None
        places = (self.path / f"previous-{number}" for number in itertools.count(1))
        place = next(place for place in places if not place.exists())
        with _making(place):
            place.mkdir()
            for name in names:
                (self.path / name).rename(place / name)
        return place

    def resume(self, planned: Results) -> Results:
        """Return the run that is saved here, or else `planned`. Refuse any other saved run."""
        present = [name for name in OUTPUTS if (self.path / name).exists()]
        saved = self.saved()
        if saved and self.is_finished(saved) and not saved.can_go_on:
            raise UsageError(f"{self.path} holds a finished run. {self.hint}")
        if present and not (saved and (saved.recommendation or saved.replaces_outputs)):
            raise UsageError(f"{self.path / present[0]} already exists. {self.hint}")
        if saved is None or not saved.runs:  # With nothing measured, the options may change.
            return planned
        migration.complete_from_plan(saved, planned)
        was, now = _identity(saved), _identity(planned)
        if changed := [name for name in was if was[name] != now[name]]:
            others = " and ".join(changed)
            raise UsageError(f"{self.path} holds a run with other {others}. {self.hint}")
        saved.own_file = planned.own_file  # The user may have edited it since.
        return saved

    def is_finished(self, results: Results) -> bool:
        return results.recommendation is not None and (self.path / REPORT).exists()

    def saved(self) -> Results | None:
        return read_results(self.path / RESULTS) if os.path.exists(self.path / RESULTS) else None

    def save(self, results: Results) -> None:
        write_text(self.path / RESULTS, json.dumps(results.model_dump(), indent=1) + "\n")

    def write_if_missing(self, name: str, text: str) -> None:
        if not (self.path / name).exists():
            write_text(self.path / name, text)

    def next_log(self, name: str) -> Path:
        logs = self.path / _LOGS
        with _making(logs):
            logs.mkdir(exist_ok=True)
        stem = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-")
        numbers = itertools.count(1)
        number = next(n for n in numbers if not any(logs.glob(f"{n:02}-*")))
        return logs / f"{number:02}-{stem}.log"


@contextlib.contextmanager
def _making(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot make the folder {path}: {error.strerror}. Choose another --out."
        ) from error


def read_results(path: Path) -> Results:
    try:
        data = json.loads(read_text(path, "results"))
        version = data.get("version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise UsageError(
                f"{path} has format version {version}, but this Draftgate reads {VERSION}. "
                "Upgrade Draftgate, or choose another --out."
            )
        return migration.migrate(Results.model_validate(data))
    except ValueError as error:
        raise UsageError(f"{path} is not a file that `draftgate tune` wrote. {_HINT}") from error


def _identity(results: Results) -> dict[str, object]:
    """What must be unchanged for the saved runs to be comparable with new ones."""
    planned = (one for one in results.candidates if one.adds_lookup_to is None)
    return {
        "hardware": {k: v for k, v in results.hardware.items() if k != "memory_bytes"},
        "versions": results.versions,
        "engine options": document_of(results.baseline),
        "prompts": results.settings.workload_sha256,
        "settings": results.settings.model_dump(exclude={"workload", "workload_sha256"}),
        "lookup settings": results.stated_lookup,
        "candidates": {one.name: (document_of(one.deployment), one.tokens) for one in planned},
    }
