"""The real controller's time in a step of the V2 runner, with asynchronous scheduling.

There is no engine. The host's lookup stands in for the worker's kernel, outside the timed calls.
"""

import argparse
import gc
import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, quantiles
from types import SimpleNamespace
from typing import Any
from unittest import mock

from app.cpu.policy.searches import DraftLimits, Searches
from app.errors import DraftgateError
from app.speculation.lookup.draft import Draft, common_prefix_length
from app.speculation.lookup.messages import LookupCommand, LookupReport
from app.speculation.lookup.records import rows_of
from app.speculation.policy import k_values_up_to
from app.speculation.settings import LookupSettings, SteeringSettings
from benchmarks.serving.report import table
from testkit.servers import describe_hardware

# By the number of requests, the most milliseconds that a step may take on average.
_BOUNDS = {1: 0.3, 16: 1.0, 64: 1.0, 256: 1.0}
# Whether the lookup is on, the share of the answers that is copied, and whether the cache is full.
_CASES = {
    "`auto` alone": (False, 0.0, False),
    "With the lookup, new text": (True, 0.0, False),
    "With the lookup, 60% copied": (True, 0.6, False),
    "The same, with no free block": (True, 0.6, True),
}
_WIDTH, _MAX_K, _VOCABULARY = 15, 6, 50_000
_STEPS, _UNTIMED = 600, 10
_NO_LIMITS = DraftLimits(1 << 30, ())


def measure(args: argparse.Namespace, folder: Path) -> bool:
    lines, met = [], True
    for batch, bound in _BOUNDS.items():
        runs = [_Engine(batch, *case).run() for case in _CASES.values()]
        met &= max(map(fmean, runs)) <= bound
        cells = (f"{fmean(times):.2f} ({quantiles(times, n=20)[-1]:.2f})" for times in runs)
        lines.append((str(batch), *cells))
    head = ("Requests", *_CASES)
    print(f"{describe_hardware()}. Milliseconds a step: mean (95th percentile)\n")
    print(table(head, lines), end="\n\n")
    return met


@dataclass
class _Request:
    """What the controller reads of vLLM's `Request`, and the text that it is going to write."""

    request_id: str
    prompt: list[int]
    answer: list[int]
    # What the model drafts at each position of the answer.
    guesses: list[int]
    spec_token_ids: list[int]
    draft: Draft | None = None
    num_output_tokens: int = 0
    num_computed_tokens: int = 0
    num_tokens: int = 0
    num_output_placeholders: int = 0
    sampling_params: None = None

    def is_finished(self) -> bool:
        return False


class _Engine:
    def __init__(self, batch: int, lookup: bool, copied: float, is_full: bool) -> None:
        self._random, self._lookup, self._is_full = random.Random(batch), lookup, is_full
        self._requests = {str(n): self._request(str(n), copied) for n in range(batch)}
        self._searches = Searches(_WIDTH, _VOCABULARY, shared=False)
        for req_id, request in self._requests.items():
            self._searches.start(req_id, request.prompt, (), 0)
        self._now = self._own_seconds = 0.0
        self._k = 0

    def run(self) -> list[float]:
        """The milliseconds of each step."""
        from app.speculation import controller  # It imports vLLM.

        with mock.patch.object(controller, "time", SimpleNamespace(perf_counter=lambda: self._now)):
            steering = controller.StepController(
                self._scheduler(k_values_up_to(_MAX_K, graphs=True))
            )
            in_flight: deque[tuple[Any, Any, float]] = deque()
            gc.freeze()  # As vLLM's engine core does, once it has started.
            times = [self._step(steering, in_flight) for _ in range(_STEPS)]
        if steering.steering.has_failed or (steering.lookup and steering.lookup.report()["errors"]):
            raise DraftgateError("The controller failed, so its time means nothing.")
        return times[_UNTIMED:]

    def _request(self, req_id: str, copied: float) -> _Request:
        """Its answer has new and copied passages, and the model is right 7 times in 10."""
        prompt = self._random.choices(range(_VOCABULARY), k=600)
        answer: list[int] = []
        while len(answer) < _STEPS * (_WIDTH + 2):
            if self._random.random() < copied:
                answer += prompt[self._random.randrange(560) :][: self._random.randint(8, 40)]
            else:
                answer += self._random.choices(range(_VOCABULARY), k=self._random.randint(5, 25))
        guesses = [token * (self._random.random() < 0.7) for token in answer]
        return _Request(req_id, prompt, answer, guesses, [])

    def _scheduler(self, k_values: list[int]) -> Any:
        drafter = SimpleNamespace(
            method="eagle3", parallel_drafting=False, use_multi_module_mtp=bool
        )
        config = SimpleNamespace(
            additional_config={}, speculative_config=drafter, num_lookahead_tokens=_MAX_K
        )
        group = SimpleNamespace(
            block_size=16, req_to_blocks={req_id: [0, 0] for req_id in self._requests}
        )
        pool = SimpleNamespace(get_num_free_blocks=lambda: 0 if self._is_full else 1 << 20)
        SteeringSettings(k_values, 3, auto=True).store(config)
        if self._lookup:
            LookupSettings(False, _MAX_K, [*k_values, _WIDTH], False).store(config)
        return SimpleNamespace(
            vllm_config=config,
            scheduler_config=SimpleNamespace(async_scheduling=True),
            max_num_scheduled_tokens=16384,
            max_model_len=32768,
            kv_cache_manager=SimpleNamespace(
                block_pool=pool, coordinator=SimpleNamespace(single_type_managers=[group])
            ),
            running=list(self._requests.values()),
            requests=self._requests,
        )

    def _step(self, controller: Any, in_flight: deque[tuple[Any, Any, float]]) -> float:
        self._own_seconds = 0
        self._timed(controller.prepare)
        counts = {req_id: 1 + len(one.spec_token_ids) for req_id, one in self._requests.items()}
        scheduled = SimpleNamespace(
            scheduled_new_reqs=(),
            num_scheduled_tokens=counts,
            total_num_scheduled_tokens=sum(counts.values()),
            scheduled_spec_decode_tokens={
                req_id: one.spec_token_ids
                for req_id, one in self._requests.items()
                if one.spec_token_ids
            },
        )
        asked, command = self._timed(controller.choose, scheduled)
        seconds = 0.006 + 2e-5 * scheduled.total_num_scheduled_tokens + 5e-4 * self._k
        in_flight.append((scheduled, self._verify(), seconds))
        self._draft(command, asked)
        if len(in_flight) > 1:
            scheduled, output, seconds = in_flight.popleft()
            self._now += seconds * self._random.lognormvariate(0, 0.05)
            self._timed(controller.observe, scheduled, output)
        return 1000 * self._own_seconds

    def _timed(self, call: Callable[..., Any], *args: Any) -> Any:
        started = time.perf_counter()
        result = call(*args)
        self._own_seconds += time.perf_counter() - started
        return result

    def _verify(self) -> Any:
        from app.speculation.messages import ReportingOutput

        sampled = []
        for one in self._requests.values():
            draft = (
                [] if one.draft is None else one.draft.tokens if self._lookup else one.draft.model
            )
            remaining = one.answer[one.num_output_tokens : one.num_output_tokens + _WIDTH + 1]
            accepted = common_prefix_length(draft[: len(one.spec_token_ids)], remaining)
            sampled.append(remaining[: accepted + 1])
            one.num_output_tokens += accepted + 1
        rows = rows_of([one.draft for one in self._requests.values()], _WIDTH)
        report = LookupReport(list(self._requests), rows.tobytes(), _WIDTH)
        indices = {req_id: index for index, req_id in enumerate(self._requests)}
        return ReportingOutput(list(self._requests), indices, sampled, report=report)

    def _draft(self, command: LookupCommand | None, asked: int) -> None:
        self._k, override_lengths = command or (asked, (8, 8, 8))
        placeholders = [-1] * asked
        for req_id, one in self._requests.items():
            done, one.spec_token_ids = one.num_output_tokens, placeholders
            context, model = one.prompt + one.answer[:done], one.guesses[done : done + self._k]
            one.draft = self._searches.draft(req_id, context, model, override_lengths, _NO_LIMITS)
