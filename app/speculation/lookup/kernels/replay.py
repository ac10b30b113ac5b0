"""The checks that need a GPU: the merge inside a CUDA graph, and its time for a large batch."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from ..records import draft_of
from ..search import Search
from .parity import Traffic, comparable, require_same
from .tables import NO_RING, NewRequest, Tables

_K, _WIDTH, _VOCABULARY, _OVERRIDE_LENGTHS = 7, 15, 150_000, (8, 4, 8)
_TOKENS_A_STEP, _EDIT_EVERY = 4, 50
_STEPS, _UNTIMED, _FILLS = 200, 20, 8
# These are one row of each kind in `TimingBatch`, and the last, whose addresses are the highest.
_COMPARED_ROWS = (0, 1, 3, -1)
# This is more than the last-level cache of an MI300X.
_CACHE_BYTES = 512 << 20


class CapturedMerge:
    def __init__(self, merge: Callable[[], torch.Tensor]) -> None:
        """`merge` is recorded and not run, so no request's state moves."""
        self._graph = torch.cuda.CUDAGraph()
        # The merge allocates pinned memory for its records, which the stricter modes forbid.
        with torch.cuda.graph(self._graph, capture_error_mode="relaxed"):
            self._records = merge()

    def replay(self) -> torch.Tensor:
        self._graph.replay()
        return self._records


class ReplayedTraffic(Traffic):
    """A CUDA graph holds its scalar arguments, so each K has one graph and fixed thresholds."""

    def __init__(self, seed: int, device: str) -> None:
        super().__init__(seed, device)
        self._override_lengths: dict[int, list[int]] = {}
        self._graphs: dict[int, CapturedMerge] = {}

    def override_lengths(self, k: int) -> list[int]:
        return self._override_lengths.setdefault(k, super().override_lengths(k))

    def merge(self, k: int, override_lengths: Sequence[int]) -> torch.Tensor:
        if k not in self._graphs:
            self._graphs[k] = CapturedMerge(partial(super().merge, k, override_lengths))
            self.covered["graphs"] += 1
        self.covered["replays"] += 1
        return self._graphs[k].replay()


class TimingBatch:
    """Even rows write new text. Odd ones copy their prompt with edits, half with a prediction."""

    def __init__(self, requests: int, tokens: int, steps: int, device: str) -> None:
        torch.manual_seed(0)
        output = steps * _TOKENS_A_STEP
        texts = torch.randint(_VOCABULARY, (requests, tokens + output), dtype=torch.int32)
        copied = texts[1::2, :output].clone()
        texts[1::2, tokens:] = copied
        texts[1::2, tokens::_EDIT_EVERY] = 0
        self._texts, self._prompt, self._steps = texts, tokens, 0
        self._predictions: list[list[int]] = [
            texts[row, :tokens].tolist() if row % 4 == 3 else [] for row in range(requests)
        ]
        self._lengths = torch.full((requests,), tokens, dtype=torch.int32, device=device)
        self._req_indices = torch.arange(requests, device=device)
        self._models = torch.randint(_VOCABULARY, (requests, _K)).to(device)
        self._drafts = torch.zeros(requests, _WIDTH, dtype=torch.int64, device=device)
        self._tables = Tables(texts.to(device), self._lengths, _VOCABULARY, _WIDTH, NO_RING)
        self._tables.warm_up()
        self._tables.add(
            [
                NewRequest(row, tokens, tokens, tokens + output, prediction)
                for row, prediction in enumerate(self._predictions)
            ]
        )

    def advance(self) -> None:
        self._lengths += _TOKENS_A_STEP
        self._steps += 1

    def merge(self) -> torch.Tensor:
        return self._tables.merge(self._req_indices, self._models, _OVERRIDE_LENGTHS, self._drafts)

    def compare(self, records: torch.Tensor) -> None:
        """Check the last step's records. Every step before it must have been merged too."""
        models = self._models.tolist()  # This waits for the device.
        for row in _COMPARED_ROWS:
            text = self._texts[row].tolist()
            search = Search(text[: self._prompt], self._predictions[row], None)
            for step in range(self._steps):
                search.extend(text[self._prompt + step * _TOKENS_A_STEP :][:_TOKENS_A_STEP])
                expected = search.draft(models[row], _WIDTH, _OVERRIDE_LENGTHS)
            require_same(comparable(draft_of(records.numpy()[row])), comparable(expected))


def time_steps(requests: int, tokens: int, device: str) -> dict[str, float]:
    """The device's time for a step with its copy to the host, and the host's for a launch."""
    batch = TimingBatch(requests, tokens, 2 * _STEPS, device)
    launches = []
    for _ in range(_STEPS):
        batch.advance()
        started = time.perf_counter()
        batch.merge()
        launches.append(1e6 * (time.perf_counter() - started))
        torch.cuda.synchronize()

    filler = torch.empty(_CACHE_BYTES, dtype=torch.uint8, device=device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_STEPS)]
    for start, end in events:
        batch.advance()
        # A model's pass leaves the caches cold, and lets the host run ahead. This imitates it.
        for _ in range(_FILLS):
            filler.zero_()
        start.record()
        records = batch.merge()  # It is launched outside any graph, as in serving.
        end.record()
    torch.cuda.synchronize()
    steps = [1e3 * start.elapsed_time(end) for start, end in events[_UNTIMED:]]
    times = {
        "median_us": statistics.median(steps),
        "p95_us": statistics.quantiles(steps, n=20)[-1],
        "host_launch_us": statistics.median(launches[_UNTIMED:]),
    }
    batch.compare(records)
    return times
