"""The folder that `--out` names. The comparison adds the files of `tune` to it."""

import contextlib
import fcntl
import shutil
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from ..errors import UsageError
from ..measure.tune.folder import REPORT, OutputFolder
from ..utils.files import read_text, write_text
from .record import VERSION, Record
from .trainer.job import EXAMPLES, LOCK, PROGRESS, Progress

RECORD = "training.json"
_FLAGS = {"model": "MODEL", "start_from": "--from", "chat": "--endpoint"}


class _Versioned(BaseModel):
    version: int


@dataclass(frozen=True)
class TrainingFolder(OutputFolder):
    hint: str = "Run the command as it was, or choose another --out."

    @property
    def checkpoint(self) -> Path:
        return self.path.absolute() / "drafter"

    @property
    def held_out(self) -> Path:
        return self.path / "held-out.jsonl"

    @property
    def work(self) -> Path:
        return self.path.absolute() / "work"

    def open(self, planned: Record) -> Record:
        """The run that is saved here, as far as `planned` can go on from it."""
        if not (self.path / RECORD).exists():
            if any(path.name != "lost+found" for path in self.path.iterdir()):
                raise UsageError(f"{self.path} holds other files. Name a new or empty folder.")
            return self._from_the_start(planned)
        saved = self._read()
        if (self.path / REPORT).exists():
            raise UsageError(f"{self.path} holds a finished run. Choose another --out.")
        self._catch_up(saved)
        trained = saved.progress.step > 0
        if not (saved.generated or trained):  # Nothing is lost, and the workload may be mended.
            return self._from_the_start(planned)
        self._refuse_change(saved.data, planned.data)
        if trained:
            self._refuse_change(saved.options, planned.options)
        else:
            self.clear_work(keep=EXAMPLES)
            saved.options, saved.progress = planned.options, Progress()
        return saved

    def save_record(self, record: Record) -> None:
        write_text(self.path / RECORD, record.model_dump_json(indent=1) + "\n")

    def finish_training(self, record: Record) -> None:
        self.save_record(record)
        shutil.rmtree(self.work, ignore_errors=True)

    def read_progress(self) -> Progress | None:
        with contextlib.suppress(FileNotFoundError):
            return Progress.model_validate_json((self.work / PROGRESS).read_bytes())
        return None

    def clear_work(self, keep: str | None = None) -> None:
        for path in self.work.glob("*"):
            if not (keep and path.name.startswith(keep)):  # SQLite's journal has its name too.
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _from_the_start(self, planned: Record) -> Record:
        self.save_record(planned)
        self.clear_work()
        self.work.mkdir(mode=0o700, exist_ok=True)  # It holds the users' text.
        return planned

    def _catch_up(self, saved: Record) -> None:
        """The trainer of a killed command saves before it ends, or may have finished."""
        with contextlib.suppress(OSError), (self.work / LOCK).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
        saved.progress = self.read_progress() or saved.progress
        if self.checkpoint.exists():
            saved.stage = "trained"
        elif saved.stage != "reading" and not (self.work / EXAMPLES).exists():
            raise UsageError(f"Files of the run in {self.path} are gone. Choose another --out.")

    def _read(self) -> Record:
        text = read_text(self.path / RECORD, "record")
        try:
            if (version := _Versioned.model_validate_json(text).version) > VERSION:
                raise UsageError(
                    f"{self.path / RECORD} has format version {version}, and this Draftgate reads "
                    f"{VERSION}. Upgrade Draftgate, or choose another --out."
                )
            return Record.model_validate_json(text)
        except ValueError as error:
            raise UsageError(
                f"{self.path / RECORD} is not a file that `draftgate train` wrote. "
                "Choose another --out."
            ) from error

    def _refuse_change(self, saved: BaseModel, planned: BaseModel) -> None:
        changed = [name for name, value in saved if getattr(planned, name) != value]
        if flags := [_FLAGS.get(name, f"--{name.replace('_', '-')}") for name in changed]:
            others = " and ".join(flags)
            raise UsageError(f"{self.path} holds a run with another {others}. {self.hint}")
