"""One pass over a workload, which counts what is read and what is left out."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..utils.text import printable
from .fields import Fields
from .files import read_records
from .prompt import Prompt
from .recordings import is_recorded, recorded_prompts
from .records import SHAPES, BadFile, BadRecord, NoRequest
from .shapes import layers_of, prompts_of
from .times import Clock
from .traces import spans_of
from .turns import Turns

logger = logging.getLogger(__name__)

# A file that begins with this many bad records is refused without reading the rest.
_HOPELESS = 1000
_FAULTS_NAMED = 5
_FIELDS_NAMED = 30


class Reading:
    def __init__(self, path: Path) -> None:
        self.requests = 0
        self.timed_requests = 0
        self.clock = Clock(self._all_layers)
        self._path = path
        self._turns = Turns()
        self._good = 0
        self._bad = 0
        self._unasked = 0
        self._as_tokens: Counter[str] = Counter()
        self._faults: list[str] = []
        self._first_unasked = ""
        self._unsent: Counter[str] = Counter()

    @property
    def skipped(self) -> int:
        return self._bad + self._unasked

    def __iter__(self) -> Iterator[list[Prompt]]:
        return (prompts for _, prompts in self.with_records())

    def with_records(self) -> Iterator[tuple[Any, list[Prompt]]]:
        """Each record, and its requests. At the end, it refuses a file that is mostly bad."""
        for where, record in spans_of(read_records(self._path)):
            unsent: set[str] = set()
            try:
                if isinstance(record, BadRecord):
                    raise record
                prompts = self._prompts_of(record, where, unsent)
            except BadFile as error:
                raise UsageError(f"{self._path}, {error}") from error
            except BadRecord as fault:
                self._skip(where, fault)
            except RecursionError:
                self._skip(where, BadRecord("this record is nested too deeply. Flatten it."))
            else:
                self._count(prompts, unsent)
                yield record, prompts
        if self._bad > self._good:
            raise self._refusal(f"{self._bad:,} of {self._bad + self._good:,} records are bad")
        if not self._good:
            first = f" At {self._first_unasked}" if self._unasked else ""
            raise UsageError(f"{self._path} holds no prompts.{first} {SHAPES}")

    def warn(self) -> None:
        warnings = []
        if self._bad:
            faults = " ".join(f"At {fault}" for fault in self._faults)
            records = self._good + self.skipped
            warnings.append(f"bad records are skipped: {self._bad:,} of {records:,}. {faults}")
        if self._unasked:
            warnings.append(
                f"records that ask for no text are left out: {self._unasked:,}, "
                f"the first at {self._first_unasked}"
            )
        if self._as_tokens:
            warnings.append(
                "recorded requests that have no form in chat are sent as their prompts' token ids: "
                f"{self._as_tokens.total():,}. Only {', '.join(self._as_tokens)} can read those."
            )
        if self.clock.fault:
            warnings.append(
                f"records whose time cannot be read: {self.clock.faults:,}. At {self.clock.fault}"
            )
        if self._unsent:
            fields = ", ".join(f"{name} ({n:,})" for name, n in self._unsent.most_common())
            warnings.append(f"these fields are not replayed, in this many records: {fields}.")
        for warning in warnings:
            logger.warning("%s", printable(f"{self._path}: {warning}"))

    def _prompts_of(self, record: Any, where: str, unsent: set[str]) -> list[Prompt]:
        def convert(record: Any) -> list[Prompt]:
            return prompts_of(record, where, self._turns, self.clock, unsent)

        if not is_recorded(record, where):
            return convert(record)
        prompts, as_tokens = recorded_prompts(record, where, unsent, convert)
        if as_tokens:
            self._as_tokens[str(record.get("target"))[:100]] += 1
        return prompts

    def _all_layers(self) -> Iterator[list[Fields]]:
        """A second pass, which a pipe does not allow."""
        for _, record in spans_of(read_records(self._path)) if self._path.is_file() else ():
            with contextlib.suppress(BadRecord, RecursionError):
                yield layers_of(record)

    def _count(self, prompts: list[Prompt], unsent: set[str]) -> None:
        self._good += 1
        self.requests += len(prompts)
        self.timed_requests += len(prompts) if prompts[0].arrived_at is not None else 0
        for name in sorted(name[:60] for name in unsent):
            named = name in self._unsent or len(self._unsent) < _FIELDS_NAMED
            self._unsent[name if named else "others"] += 1

    def _skip(self, where: str, fault: BadRecord) -> None:
        if isinstance(fault, NoRequest):
            self._unasked += 1
            self._first_unasked = self._first_unasked or f"{where}: {fault}"
            return
        self._bad += 1
        if len(self._faults) < _FAULTS_NAMED:
            # Only the first has its fix, to keep the warning short.
            cause = str(fault).partition(". ")[0].removesuffix(".") + "." if self._faults else fault
            self._faults.append(f"{where}: {cause}")
        if self._bad == _HOPELESS and not self._good:
            raise self._refusal(f"The first {_HOPELESS:,} records are bad")

    def _refusal(self, extent: str) -> UsageError:
        text = f"{self._path}, {self._faults[0]}"
        return UsageError(printable(f"{text} {extent}." if self._bad > 1 else text))
