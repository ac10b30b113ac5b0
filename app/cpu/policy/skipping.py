"""The policy for a draft model that is skipped at K=0, even for prompts.

Before the drafter resumes, its KV cache must be backfilled with the tokens that it missed. That
makes leaving K=0 expensive, so acceptance is sampled with shadow drafts instead: the drafter
predicts the last tokens of one request's answer, and nothing is verified.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ...speculation.policy.exploration import Exploration, Explorer, SearchTerms
from ...speculation.policy.policy import Policy
from ...speculation.policy.step import Step, by_position
from ...speculation.policy.step_time import StepTimes
from ...speculation.policy.throughput import ThroughputModel, ThroughputTable

# A backfill must pay back within this many steps, plus those already spent waiting to resume.
_PAYBACK_STEPS = 10
_MAX_WAIT_STEPS = 50
# Replaces `SearchTerms.min_gain` for an exploration that needs a backfill.
_MIN_GAIN_TO_RESUME = 0.003
_PROMPT_DECAY = 0.998


class SkippedDrafter(Protocol):
    def backfill_tokens(self) -> int:
        """The tokens that the drafter must prefill before it can draft for all running requests."""

    def mean_remaining_tokens(self) -> float:
        """How far the running requests are from their `max_tokens`."""

    def shadow_draft_tokens(self) -> int | None:
        """The tokens that a shadow draft would prefill. None if no request is far enough along."""

    def request_shadow_draft(self) -> None:
        """Make one in the step that is being scheduled."""


@dataclass(slots=True)
class SkippingStep(Step):
    has_finished_reqs: bool = False
    # For each token of a shadow draft, whether the drafter predicted it.
    shadow_hits: Sequence[bool] = ()


class ShadowDraft(Exploration):
    @property
    def subject(self) -> str:
        return "The drafter"


class SkippingThroughputModel(ThroughputModel):
    """Charges every K above 0 for the drafter's prefill of prompts, which K=0 saves."""

    def __init__(self, choices: Sequence[int]) -> None:
        super().__init__(choices)
        self._prompt_tokens = self._output_tokens = self._prompt_to_output = 0.0

    def observe(
        self, step: Step, seconds: float, verified_k: int, drafted_k: int, num_positions: int
    ) -> None:
        assert isinstance(step, SkippingStep)
        if step.shadow_hits:
            ceiling = self.choices[-1]
            lengths = _accepted_lengths(step.shadow_hits, ceiling)
            count = len(lengths)
            self.acceptance.observe(ceiling, count, [count] * ceiling, by_position(lengths))
        else:
            super().observe(step, seconds, verified_k, drafted_k, num_positions)
        # Take the ratio as requests finish. Earlier, a prompt is counted and its answer is not.
        if step.has_finished_reqs and self._output_tokens:
            self._prompt_to_output = self._prompt_tokens / self._output_tokens
        self._prompt_tokens = self._prompt_tokens * _PROMPT_DECAY + step.prompt_tokens
        self._output_tokens *= _PROMPT_DECAY
        self._output_tokens += step.num_decode_reqs + sum(step.accepted)

    def _decode_seconds(self, times: StepTimes, step: Step, index: int) -> float:
        """Includes a backfill, because every decoding request waits for it."""
        backfill = times.drafter_token_seconds * max(0, step.drafter_tokens - step.prompt_tokens)
        return super()._decode_seconds(times, step, index) + backfill

    def _drafting_overhead(self, times: StepTimes) -> float:
        return times.drafter_token_seconds * self._prompt_to_output


class SkippingExplorer(Explorer):
    _sample_period = 48

    def __init__(self, model: ThroughputModel, drafter: SkippedDrafter) -> None:
        super().__init__(model)
        self._drafter = drafter
        self._monitor.initial_steps = 0.5  # The engine starts at K=0, so that is timed for free.

    def settle_shadow_draft(self, overhead_seconds: float) -> None:
        """The step-time model skips shadow drafts, so refund what was over-reserved for one."""
        if isinstance(last := self._last, ShadowDraft):
            last.budget.refund(max(0, last.cost - max(0, overhead_seconds)))
            last.cost = 0

    def _search_terms(self, table: ThroughputTable, best: int) -> SearchTerms:
        terms = super()._search_terms(table, best)
        if best or not (cost := _backfill_seconds(table, self._drafter)):
            return terms
        # A backfill is of use only until the running requests finish.
        steps = min(terms.payback_steps, self._drafter.mean_remaining_tokens())
        return SearchTerms(_MIN_GAIN_TO_RESUME, steps, cost)

    def _acceptance_sample(
        self, table: ThroughputTable, again: bool, reason: str
    ) -> Exploration | None:
        if again or (num_tokens := self._drafter.shadow_draft_tokens()) is None:
            return None
        # One pass of the drafter costs less than a draft for one request would add to a step.
        one_pass = (table.seconds[1] - table.seconds[0]) / table.batch
        cost = table.times.drafter_token_seconds * num_tokens + max(0, one_pass)
        return ShadowDraft(0, 1, reason, self._monitor, cost)


class SkippingPolicy(Policy):
    """Observes `SkippingStep`s."""

    _explorer: SkippingExplorer

    def __init__(self, drafter: SkippedDrafter, choices: Sequence[int], start: int) -> None:
        # Always start at K=0: the prompts can be backfilled once drafting is expected to pay.
        super().__init__(choices, 0, SkippingExplorer(SkippingThroughputModel(choices), drafter))
        self._drafter = drafter
        self._waited_steps = 0

    def add_engine_time(self, step: Step, seconds: float) -> None:
        assert isinstance(step, SkippingStep)
        if step.shadow_hits and (times := self.model.step_time.current) is not None:
            self._explorer.settle_shadow_draft(seconds - times.full_step_seconds(self._best))
        super().add_engine_time(step, seconds)

    def choose(self, batch: int) -> int:
        k = super().choose(batch)
        if isinstance(self._exploration, ShadowDraft):
            self._drafter.request_shadow_draft()
        return k

    def _is_steady(self, batch: int) -> bool:
        return not self._waited_steps and super()._is_steady(batch)

    def _faster_choice(self, table: ThroughputTable) -> int | None:
        faster = super()._faster_choice(table)
        if faster is not None and not self._best and self._waited_steps < _MAX_WAIT_STEPS:
            steps = min(_PAYBACK_STEPS + self._waited_steps, self._drafter.mean_remaining_tokens())
            saved = table.seconds[0] * (1 - table.rates[0] / table.rates[faster]) * steps
            if saved < _backfill_seconds(table, self._drafter):
                self._waited_steps += 1
                return None
        self._waited_steps = 0
        return faster


def _backfill_seconds(table: ThroughputTable, drafter: SkippedDrafter) -> float:
    return table.times.drafter_token_seconds * drafter.backfill_tokens()


def _accepted_lengths(hits: Sequence[bool], num_spec_tokens: int) -> list[int]:
    """The accepted length of each draft, had the engine drafted through these tokens."""
    lengths, start = [], 0
    while start < len(hits):
        length = [*hits[start : start + num_spec_tokens], False].index(False)
        lengths.append(length)
        start += length + 1
    return lengths
