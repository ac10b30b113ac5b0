"""One pass over a workload, which counts what is read and what is left out."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..utils.text import printable
from .faults import SHAPES, BadFile, BadRecord, NoRequest
from .fields import Fields
from .files import read_rows
from .hub import find
from .logs import layers_of, split_traces
from .prompt import Conversation, Group, Prompt
from .requests import Converter
from .selection import EVERYTHING, Selection
from .times import Clock

logger = logging.getLogger(__name__)

# A file that begins with this many bad records is refused without reading the rest.
_HOPELESS = 1000
_FAULTS_NAMED = 5
_FIELDS_NAMED = 30


def open_workload(name: str, selection: Selection = EVERYTHING) -> "Reading":
    return Reading(find(name), selection)


def read_workload(name: str) -> list[Prompt]:
    """Return every request of a workload that is known to be small."""
    reading = open_workload(name)
    prompts = [prompt for requests in reading for prompt in requests]
    reading.warn()
    return prompts


def load_workload(name: str) -> list[Conversation]:
    return [prompt.messages for prompt in read_workload(name)]


class Reading:
    def __init__(self, path: Path, selection: Selection = EVERYTHING) -> None:
        self.path, self._selection = path, selection
        # These count the selected requests: in all, by group, and by the load that each met.
        self.requests = self.timed_requests = 0
        self.groups: Counter[Group] = Counter()
        self.in_flight: Counter[int] = Counter()
        # These two also cover the requests that are not selected.
        self._key_names: set[str] = set()
        self._latest = 0.0
        self.clock = Clock(self._all_layers)
        self._converter = Converter(self.clock)
        # How many records are good, are bad, and ask for no text.
        self._good = self._bad = self._unasked = 0
        self._faults: list[str] = []
        self._first_unasked = ""
        self._unsent: Counter[str] = Counter()

    @property
    def skipped(self) -> int:
        return self._bad + self._unasked

    def __iter__(self) -> Iterator[list[Prompt]]:
        return (prompts for _, prompts in self.with_records())

    def with_records(self) -> Iterator[tuple[Any, list[Prompt]]]:
        """Yield each record with its requests. At the end, refuse a file that is mostly bad."""
        for where, record in split_traces(read_rows(self.path)):
            unsent: set[str] = set()
            try:
                prompts = self._converter.prompts_of(record, where, unsent)
            except BadFile as error:
                raise UsageError(f"{self.path}, {error}") from error
            except NoRequest as reason:
                self._unasked += 1
                self._first_unasked = self._first_unasked or f"{where}: {reason}"
            except BadRecord as fault:
                self._count_bad(where, str(fault))
            except RecursionError:
                self._count_bad(where, "this record is nested too deeply. Flatten it.")
            else:
                self._good += 1
                self._key_names.update(filter(None, [prompts[0].key_name]))
                self._latest = max(self._latest, prompts[0].arrived_at or 0)
                if self._selection.takes(prompts[0]):
                    self._count_selected(prompts, unsent)
                    yield record, prompts
        if self._bad > self._good:
            raise self._refusal(f"{self._bad:,} of {self._bad + self._good:,} records are bad")
        if not self._good:
            first = f" At {self._first_unasked}" if self._unasked else ""
            raise UsageError(f"{self.path} holds no prompts.{first} {SHAPES}")
        self._selection.require_some(self.path, self.requests, self._key_names, self._latest)

    def warn(self) -> None:
        for warning in self._warnings():
            logger.warning("%s", printable(f"{self.path}: {warning}"))

    def _warnings(self) -> Iterator[str]:
        if self._bad:
            faults = " ".join(f"At {fault}" for fault in self._faults)
            records = self._good + self.skipped
            yield f"bad records are skipped: {self._bad:,} of {records:,}. {faults}"
        if self._unasked:
            yield (
                f"records that ask for no text are left out: {self._unasked:,}, "
                f"the first at {self._first_unasked}"
            )
        if models := self._converter.sent_as_tokens:
            yield (
                "recorded requests that have no form in chat are sent as their prompts' token ids: "
                f"{models.total():,}. Only {', '.join(models)} can read those."
            )
        if self.clock.fault:
            yield f"records whose time cannot be read: {self.clock.faults:,}. At {self.clock.fault}"
        if self._unsent:
            fields = ", ".join(f"{name} ({n:,})" for name, n in self._unsent.most_common())
            yield f"these fields are not replayed, in this many records: {fields}."

    def _all_layers(self) -> Iterator[list[Fields]]:
        """Read the file a second time, unless it is a pipe."""
        for _, record in split_traces(read_rows(self.path)) if self.path.is_file() else ():
            with contextlib.suppress(BadRecord, RecursionError):
                yield layers_of(record)

    def _count_selected(self, prompts: list[Prompt], unsent: set[str]) -> None:
        self.groups[prompts[0].group] += len(prompts)
        self.in_flight.update(filter(None, [prompts[0].in_flight]))
        self.requests += len(prompts)
        self.timed_requests += len(prompts) if prompts[0].arrived_at is not None else 0
        for name in sorted(name[:60] for name in unsent):
            named = name in self._unsent or len(self._unsent) < _FIELDS_NAMED
            self._unsent[name if named else "others"] += 1

    def _count_bad(self, where: str, fault: str) -> None:
        self._bad += 1
        if self._faults:  # Only the first fault keeps its cure, so that the warning stays short.
            fault = fault.partition(". ")[0].removesuffix(".") + "."
        if len(self._faults) < _FAULTS_NAMED:
            self._faults.append(f"{where}: {fault}")
        if self._bad == _HOPELESS and not self._good:
            raise self._refusal(f"The first {_HOPELESS:,} records are bad")

    def _refusal(self, extent: str) -> UsageError:
        text = f"{self.path}, {self._faults[0]}"
        return UsageError(printable(f"{text} {extent}." if self._bad > 1 else text))
