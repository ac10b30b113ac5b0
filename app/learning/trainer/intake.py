"""Join the rows that the workers send into examples. They exist only in memory."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, Listener
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...errors import DraftgateError
from ...training.trainer.examples import Example
from ..messages import EXAMPLE_TOKENS, MAX_CAPTURED, PROMPT_TOKENS, CapturedSequence, Rows

# The next example of a long answer begins with this many tokens of the last one, as its prompt.
_OVERLAP = 256
_MIN_ANSWER_TOKENS = 4
# In bfloat16, NaN and infinity have all of these bits set.
_EXPONENT = 0x7F80


@dataclass(frozen=True)
class Captured:
    example: Example
    # A row for each token, as in `Rows`.
    states: NDArray[np.int16]
    team: int


class _Sequence:
    """A step's rows replace any from the same position on, which were of a rejected draft."""

    def __init__(self, about: CapturedSequence, width: int) -> None:
        self._team, self._answer_start = about.team, about.prompt_length
        self._tokens = np.empty(EXAMPLE_TOKENS + 2 * PROMPT_TOKENS, np.int64)
        self._states = np.empty((len(self._tokens), width), np.int16)
        # The position of the first row, the rows held, and how many of them are sure to be right.
        self._start = self._length = self._certain = 0

    def add(
        self, position: int, tokens: NDArray[np.int64], states: NDArray[np.int16]
    ) -> Iterator[Captured]:
        if not 0 <= position - self._start <= self._length:  # As after a preemption.
            yield from self.finish()
            self._start = position
        while (row := position - self._start) > EXAMPLE_TOKENS:
            yield from self._example(EXAMPLE_TOKENS)
            dropped = EXAMPLE_TOKENS - _OVERLAP
            for rows in (self._tokens, self._states):
                rows[: row - dropped] = rows[dropped:row]
            self._answer_start = self._start + EXAMPLE_TOKENS
            self._start += dropped
        self._length, self._certain = row + len(tokens), row + 1
        self._tokens[row : self._length], self._states[row : self._length] = tokens, states

    def finish(self) -> Iterator[Captured]:
        return self._example(min(self._certain, EXAMPLE_TOKENS))

    def _example(self, length: int) -> Iterator[Captured]:
        prompt_length = max(1, self._answer_start - self._start)
        tokens, states = self._tokens[:length], self._states[:length]
        is_finite = not (states & _EXPONENT == _EXPONENT).any()
        if length - prompt_length >= _MIN_ANSWER_TOKENS and is_finite and tokens.min() >= 0:
            yield Captured(Example(tokens.copy(), prompt_length), states.copy(), self._team)


class Assembler:
    """It takes the messages of one engine, in their order."""

    def __init__(self) -> None:
        self.open: dict[str, _Sequence] = {}
        self._last_number = -1

    def add(self, rows: Rows) -> Iterator[Captured]:
        running = {sequence.req_id: sequence for sequence in rows.sequences}
        # A dropped step would have replaced a rejected draft, so no sequence can be continued.
        continued = running.keys() if rows.number == self._last_number + 1 else set()
        self._last_number = rows.number
        for req_id in self.open.keys() - continued:
            yield from self.open.pop(req_id).finish()
        start = 0
        for req_id, count in rows.counts.items():
            if req_id not in self.open:
                self.open[req_id] = _Sequence(running[req_id], rows.states.shape[1])
            own = slice(start, start + count)
            position = int(rows.positions[start])
            yield from self.open[req_id].add(position, rows.tokens[own], rows.states[own])
            start += count


class Intake:
    def __init__(self, address: str) -> None:
        Path(address).unlink(missing_ok=True)  # An earlier trainer has left it.
        self._listener = Listener(address, backlog=64)
        self._assemblers: list[Assembler] = []
        self._finished: queue.Queue[Captured] = queue.Queue(2 * MAX_CAPTURED)
        self._error: Exception | None = None
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def num_open(self) -> int:
        return sum(len(assembler.open) for assembler in self._assemblers)

    def take(self) -> Iterator[Captured]:
        if self._error is not None:
            raise self._error
        while not self._finished.empty():
            yield self._finished.get()

    def _accept(self) -> None:
        while True:
            worker = self._listener.accept()
            threading.Thread(target=self._receive, args=[worker], daemon=True).start()

    def _receive(self, worker: Connection) -> None:
        self._assemblers.append(assembler := Assembler())
        try:
            while (rows := worker.recv()).failure is None:
                for captured in assembler.add(rows):
                    with contextlib.suppress(queue.Full):
                        self._finished.put_nowait(captured)
            self._error = DraftgateError(
                f"A worker's capture failed with {rows.failure}. Report that, with the log."
            )
        except (EOFError, OSError):  # The engine has ended.
            assembler.open = {}
        except Exception as error:
            self._error = error
