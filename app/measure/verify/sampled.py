"""Could two sets of sampled answers have come from one distribution?

These are permutation tests, so their p-values are exact at any size of sample. Answers are only
exchanged within a stratum: those with the same prompt, or the same prompt and first token.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from statistics import mean

import numpy as np
from numpy.typing import NDArray

from .cases import Case
from .collect import Completion

_BATCHES, _SHUFFLES = 10, 5000

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Observation:
    stratum: Hashable
    # What was sampled, and the log of its rank in the model's own order of likelihood.
    outcome: str
    log_rank: float | None


def observations(
    observe: Callable[[str, Completion], Observation | None],
    case: Case,
    answers: Sequence[Completion],
) -> list[Observation]:
    return list(filter(None, map(observe, (prompt.where for prompt in case.prompts), answers)))


def second_token(prompt: str, answer: Completion) -> Observation | None:
    """The first token comes from prefill, and is never drafted."""
    if answer.tokens is None:
        return Observation(prompt, answer.text, None)
    if len(answer.tokens) < 2:
        return None
    first, second = answer.tokens[:2]
    return Observation((prompt, first.text), second.text, math.log1p(second.rank))


def later_tokens(prompt: str, answer: Completion) -> Observation | None:
    if answer.tokens is None or len(answer.tokens) < 2:
        return None
    return Observation(prompt, "", mean(math.log1p(token.rank) for token in answer.tokens[1:]))


def same_ranks(candidate: Sequence[Observation], reference: Sequence[Observation]) -> float | None:
    """Temperature, top-p and top-k all change the ranks of the tokens that are sampled.

    Rounding can swap two tokens at the edge of top-p or top-k, but does not change the ranks.
    """
    return _p_value(candidate, reference, _ranks, lambda sums: np.abs(sums.sum(axis=1)))


def same_outcomes(
    candidate: Sequence[Observation], reference: Sequence[Observation]
) -> float | None:
    """Chi-square, on the counts of each outcome."""
    return _p_value(candidate, reference, _outcomes, lambda sums: (sums**2).sum(axis=1))


def _ranks(stratum: Sequence[Observation]) -> Array:
    return np.array([[one.log_rank or 0.0] for one in stratum])


def _outcomes(stratum: Sequence[Observation]) -> Array:
    outcomes = sorted({one.outcome for one in stratum})
    table = np.array([[one.outcome == outcome for outcome in outcomes] for one in stratum], float)
    scaled: Array = table / np.sqrt(table.sum(axis=0))
    return scaled


def _p_value(
    candidate: Sequence[Observation],
    reference: Sequence[Observation],
    features: Callable[[Sequence[Observation]], Array],
    statistic: Callable[[Array], Array],
) -> float | None:
    """Return None if no exchange changes anything, since the test could then never fail."""
    strata: defaultdict[Hashable, tuple[list[Observation], ...]] = defaultdict(lambda: ([], []))
    for server, observations in enumerate((candidate, reference)):
        for one in observations:
            strata[one.stratum][server].append(one)
    parts = []
    for a, b in strata.values():
        table = features([*a, *b])
        if a and b and np.ptp(table, axis=0).any():
            parts.append((np.arange(len(table)) < len(a), table - table.mean(axis=0)))
    if not parts:
        return None
    seen = statistic(np.hstack([is_candidate[None] @ table for is_candidate, table in parts]))[0]
    random, as_far = np.random.default_rng(0), 0
    for _ in range(_BATCHES):
        sums = [
            random.permuted(np.tile(is_candidate, (_SHUFFLES, 1)), axis=1) @ table
            for is_candidate, table in parts
        ]
        as_far += int((statistic(np.hstack(sums)) >= seen - 1e-9).sum())
    return (1 + as_far) / (1 + _BATCHES * _SHUFFLES)
