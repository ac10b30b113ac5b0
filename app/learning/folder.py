"""The folder of `--learn`, in format version 1: `learning.json`, and the last few checkpoints.

A checkpoint is complete on the disk before the index names it, and the index is replaced in one
step. So a reader, or a start after a kill, always finds a whole checkpoint.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from secrets import token_hex
from typing import IO, Annotated, Literal

from pydantic import BaseModel, StringConstraints

from ..errors import DraftgateError, UsageError

INDEX = "learning.json"
KEPT = 3
_CHECKPOINT = r"checkpoint-\d{6,}"
_SCRATCH = ".partial-"


class Entry(BaseModel):
    name: Annotated[str, StringConstraints(pattern=f"^{_CHECKPOINT}$")]
    # The hash of its weights. It is None for a new head that has had no training.
    checkpoint: str | None
    created_at: datetime
    # For a head that began from nothing, the training steps that it has had.
    steps_since_new: int | None = None


class Index(BaseModel):
    version: Literal[1] = 1
    target: str
    method: str
    # The drafter that the learning began from. None for a new head, or the target's own MTP layer.
    origin: str | None
    # The checkpoint to serve is the last. With none, or after an undo to it, the origin serves.
    checkpoints: list[Entry] = []
    serves_origin: bool = False
    # The number in the next checkpoint's name. No name is used twice, since replicas compare them.
    next_number: int = 0

    @property
    def current(self) -> Entry | None:
        return self.checkpoints[-1] if self.checkpoints and not self.serves_origin else None


class LearningFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser().absolute()
        self._learner_lock: IO[str] | None = None

    def read(self) -> Index | None:
        """None if the folder does not exist yet, or is empty."""
        path = self.path / INDEX
        try:
            names = os.listdir(self.path)
            if INDEX in names:
                data = json.loads(path.read_bytes())
                if isinstance(data, dict) and data.get("version", 1) != 1:
                    raise UsageError(f"{path} is from a later release. Upgrade Draftgate.")
                return Index.model_validate(data)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UsageError(
                f"Cannot read the folder of --learn, {self.path}: {error.strerror}. Check the path."
            ) from error
        except ValueError as error:
            raise UsageError(f"{path} is damaged. Restore it, or name a new folder.") from error
        if any(not name.startswith(".") and name != "lost+found" for name in names):
            raise UsageError(
                f"{self.path} has files, but no {INDEX}. Give --learn a new or empty folder."
            )
        return None

    def serving(self, index: Index) -> str | None:
        """The drafter that the index says to serve, as `--spec-model` would name it."""
        return str(self.path / index.current.name) if index.current else index.origin

    @contextlib.contextmanager
    def beginning(self) -> Iterator[None]:
        """Of several replicas that start together, only one is in this block at a time."""
        with self._explained():
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            with (self.path / ".begin.lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield

    def try_to_lead(self) -> bool:
        """Whether this gateway is the one that trains. It stays so until its process ends."""
        if self._learner_lock is None:
            with self._explained(), contextlib.ExitStack() as stack:
                lock = stack.enter_context((self.path / ".learner.lock").open("a"))
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._learner_lock = lock
                    stack.pop_all()
        return self._learner_lock is not None

    def new_scratch(self) -> Path:
        """A path for a checkpoint that is being written. What an earlier writer left is removed."""
        for left in self.path.glob(f"{_SCRATCH}*"):
            shutil.rmtree(left, ignore_errors=True)
        return self.path / f"{_SCRATCH}{token_hex(4)}"

    def take(self, index: Index, written: Path) -> Path:
        """Give a written checkpoint its lasting name. It does not count until `add` is called."""
        place = self.path / f"checkpoint-{index.next_number:06}"
        with self._explained():
            for path in (*written.iterdir(), written):
                _sync(path)
            shutil.rmtree(place, ignore_errors=True)  # A kill may have come before its `add`.
            return written.rename(place)

    def copy_in(self, index: Index, checkpoint: Path) -> Path:
        """As `take`, for a checkpoint that is not ours to move."""
        copy = self.path / f"{_SCRATCH}{token_hex(4)}"
        with self._explained():
            copy.mkdir()
            for file in filter(Path.is_file, checkpoint.iterdir()):
                shutil.copyfile(file, copy / file.name)
        return self.take(index, copy)

    def add(self, index: Index, place: Path, hash: str | None, steps: int | None) -> None:
        now = datetime.now(UTC).replace(microsecond=0)
        index.next_number += 1
        entry = Entry(name=place.name, checkpoint=hash, created_at=now, steps_since_new=steps)
        self.serve(index, entry)

    def serve(self, index: Index, entry: Entry | None) -> None:
        """Make it the current checkpoint. None stands for the origin."""
        index.serves_origin = entry is None
        if entry is not None:
            others = [other for other in index.checkpoints if other.name != entry.name]
            index.checkpoints = [*others, entry][-KEPT:]
        self.write(index)
        kept = {entry.name for entry in index.checkpoints}
        for path in self.path.iterdir():
            if re.fullmatch(_CHECKPOINT, path.name) and path.name not in kept:
                shutil.rmtree(path, ignore_errors=True)

    def write(self, index: Index) -> None:
        partial = self.path / f".{INDEX}.partial"
        with self._explained():
            partial.write_text(index.model_dump_json(indent=2) + "\n", encoding="utf-8")
            _sync(partial)
            partial.replace(self.path / INDEX)
            _sync(self.path)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DraftgateError(
                f"Cannot write in {self.path}: {error.strerror}. "
                "Check the folder's permissions and free space."
            ) from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
