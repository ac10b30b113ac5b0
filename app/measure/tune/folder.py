"""The folder that `--out` names. Nothing in it is overwritten unasked."""

import contextlib
import fcntl
import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...config.export import document_of
from ...errors import UsageError
from ...utils.files import read_text, write_text
from .candidates import with_stated_lookup
from .results import VERSION, Results

RESULTS, DEPLOYMENT, TABLE, REPORT = "results.json", "deployment.yaml", "results.csv", "report.html"
_LOGS = "logs"
_HINT = "Choose another --out, or pass --overwrite."


@dataclass(frozen=True)
class OutputFolder:
    path: Path
    # What to do about a folder that holds another run.
    hint: str = _HINT

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with _making(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
            os.stat(f"{self.path}/.")  # A folder may be read and still not be entered.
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

    def set_aside(self) -> Path | None:
        """Move an earlier run's files into a folder of their own, and return its path."""
        names = [n for n in (RESULTS, DEPLOYMENT, TABLE, REPORT, _LOGS) if (self.path / n).exists()]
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
        """The run that is saved here, if it is the one that is planned. Else `planned`."""
        present = [name for name in (DEPLOYMENT, TABLE, REPORT) if (self.path / name).exists()]
        saved = read_results(self.path / RESULTS) if (self.path / RESULTS).exists() else None
        if saved and saved.recommendation and REPORT in present:
            raise UsageError(f"{self.path} holds a finished run. {self.hint}")
        if present and not (saved and saved.recommendation):
            raise UsageError(f"{self.path / present[0]} is there already. {self.hint}")
        if saved is None or not saved.runs:  # With nothing measured, the options may change.
            return planned
        was, now = (_identity(one, saved.paired) for one in (saved, planned))
        if changed := [name for name in was if was[name] != now[name]]:
            others = " and ".join(changed)
            raise UsageError(f"{self.path} holds a run with other {others}. {self.hint}")
        saved.own_file = planned.own_file  # It may have been edited, or not have been saved.
        return saved

    def began_unpaired(self) -> bool:
        """Whether its run began under a release that took the first prompts, and paired no runs."""
        saved = read_results(self.path / RESULTS) if os.path.isfile(self.path / RESULTS) else None
        return saved is not None and any(run.start is None for run in saved.runs)

    def save(self, results: Results) -> None:
        write_text(self.path / RESULTS, json.dumps(results.model_dump(), indent=1) + "\n")

    def add(self, name: str, text: str) -> None:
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
        if (
            isinstance(data, dict)
            and isinstance(data.get("version"), int)
            and data["version"] > VERSION
        ):
            raise UsageError(
                f"{path} has format version {data['version']}, and this Draftgate reads {VERSION}. "
                "Upgrade Draftgate, or choose another --out."
            )
        return Results.model_validate(data)
    except ValueError as error:
        raise UsageError(f"{path} is not a file that `draftgate tune` wrote. {_HINT}") from error


def _identity(results: Results, paired: bool) -> dict[str, object]:
    """What must be unchanged for the saved runs to be comparable with new ones."""
    hardware = {k: v for k, v in results.hardware.items() if k != "memory_bytes"}
    settings = results.settings
    return {
        "hardware": hardware,
        "versions": results.versions,
        "engine options": document_of(results.baseline),
        # Releases that did not pair runs hashed the whole workload, and none of their runs counts.
        "prompts": settings.workload_sha256 if paired else settings.workload,
        "settings": settings.model_dump(
            exclude={"workload", "workload_sha256", *([] if paired else ["seed"])}
        ),
        "lookup settings": results.stated_lookup,
        "candidates": [
            (one.name, document_of(with_stated_lookup(one.deployment)), one.tokens)
            for one in results.candidates
            if one.adds_lookup_to is None
        ],
    }
