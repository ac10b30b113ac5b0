"""The saved state of a run: `training.json`, and the other files in the folder of `--out`."""

import contextlib
import fcntl
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from ..errors import UsageError
from ..measure.tune.folder import REPORT, OutputFolder
from ..utils.files import read_text, write_text
from ..workloads import Prompt
from .trainer.examples import Size
from .trainer.job import EXAMPLES, LOCK, PROGRESS, Estimate, Progress

RECORD, VERSION = "training.json", 1
# The options whose flag does not follow from their name.
_FLAGS = {"model": "MODEL", "start_from": "--from", "chat": "--endpoint", "key_names": "--key-name"}


class DataOptions(BaseModel):
    """The options that cannot change once an answer has been generated."""

    model: str
    workload: str
    seed: int
    chat: bool
    # With None, each request keeps its own value.
    max_tokens: int | None
    temperature: float | None
    key_names: list[str] = []
    since: str | None = None


class TrainingOptions(BaseModel):
    """The options that cannot change once a training step has been saved."""

    method: str
    start_from: str | None
    max_length: int
    learning_rate: float | None


class Record(BaseModel):
    """The contents of `training.json`."""

    version: Literal[1] = 1
    data: DataOptions
    options: TrainingOptions
    stage: Literal["reading", "generating", "training", "trained"] = "reading"
    # The budget spent over all resumptions: in total, and on generating answers.
    seconds: float = 0
    generation_seconds: float = 0
    # The answers by their source, and the requests that gave no example by the reason.
    recorded: int = 0
    generated: int = 0
    left_out: dict[str, int] = {}
    # The same by the reason and then by key name, where the workload has those.
    left_out_by_key: dict[str, dict[str, int]] = {}
    # For each key name, its examples that are trained on, and its prompts over --max-length.
    trained_by_key: dict[str, int] = {}
    too_long_by_key: dict[str, int] = {}
    # Examples over --max-length: those whose answer is cut, and those whose prompt is too long.
    cut: int = 0
    too_long: int = 0
    training: Size | None = None
    held_out: Size | None = None
    estimate: Estimate | None = None
    processes: int = 1
    progress: Progress = Progress()

    def leave_out(self, reason: str, prompt: Prompt) -> None:
        self.left_out[reason] = self.left_out.get(reason, 0) + 1
        if (name := prompt.key_name) is not None:
            by_key = self.left_out_by_key.setdefault(reason, {})
            by_key[name] = by_key.get(name, 0) + 1


class _Versioned(BaseModel):
    version: int


@dataclass(frozen=True)
class TrainingFolder(OutputFolder):
    """The final comparison adds the files of `tune` to the same folder."""

    hint: str = "Repeat its options to resume it, or choose another --out."
    budget_flag: str = "--tune-budget"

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
        """Return the run that is saved here if `planned` can resume it, or start `planned`."""
        if not (self.path / RECORD).exists():
            if any(path.name != "lost+found" for path in self.path.iterdir()):
                raise UsageError(f"{self.path} holds other files. Name a new or empty folder.")
            return self._start(planned)
        saved = self._read()
        if (self.path / REPORT).exists() and not ((tuned := self.saved()) and tuned.can_go_on):
            raise UsageError(f"{self.path} holds a finished run. Choose another --out.")
        self._catch_up(saved)
        trained = saved.progress.step > 0
        if not (saved.generated or trained):
            # Starting again loses nothing, and reads the workload again in case it was corrected.
            return self._start(planned)
        self._refuse_change(saved.data, planned.data)
        if trained:
            self._refuse_change(saved.options, planned.options)
        else:
            self._clear_work(keep=EXAMPLES)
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

    def _clear_work(self, keep: str | None = None) -> None:
        for path in self.work.glob("*"):
            if not (keep and path.name.startswith(keep)):  # The prefix keeps SQLite's journal too.
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _start(self, planned: Record) -> Record:
        self.save_record(planned)
        self._clear_work()
        self.work.mkdir(mode=0o700, exist_ok=True)  # It holds the users' text.
        return planned

    def _catch_up(self, saved: Record) -> None:
        """A killed command's trainer still saves, or even finishes. Wait for it, and read on."""
        with contextlib.suppress(OSError), (self.work / LOCK).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
        saved.progress = self.read_progress() or saved.progress
        if self.checkpoint.exists():
            saved.stage = "trained"
        elif saved.stage != "reading" and not (self.work / EXAMPLES).exists():
            raise UsageError(f"The examples of the run in {self.path} are gone. Use another --out.")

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


@dataclass
class Budget:
    """The time that `--budget` allows, of which earlier commands may have spent a part."""

    seconds: float
    # When the run would have begun had it never been interrupted, by `time.monotonic`.
    began: float

    @property
    def spent(self) -> float:
        return time.monotonic() - self.began

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        stopped = time.monotonic()
        try:
            yield
        finally:
            self.began += time.monotonic() - stopped
