"""A step's time from its tokens and the drafter's passes, so that each has its own price.

A Kalman filter over a linear model. The time for tokens is a broken line, because on most machines
the first few are nearly free. Every constant is a ratio, so it suits a CPU as well as a GPU.
"""

from typing import NamedTuple

import numpy as np

_KNOTS = np.array([1, 2, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1 << 20], float)
_SPANS = np.diff(_KNOTS)
# The state has these in front of the line's slopes.
_STEP, _REQUEST, _PASS, _PASS_REQUEST, _DRAFTER_TOKEN, _SLOPES = range(6)
# One step's error. Prompts have no logits and may cost a step its graph, so they fit less well.
_NOISE, _PROMPT_NOISE = 0.08, 0.25
_SURPRISE_SIGMAS = 3
# For each step: how far the machine's speed drifts, and each price alone.
_SPEED_DRIFT, _DRIFT = 0.015, 0.004
# A width is priced this many sigmas low. Else one that is wrongly thought dear is never tried.
_HOPE = 0.5
_MAX_WAITED = 16


class Work(NamedTuple):
    requests: int
    tokens: int
    passes: int
    # Tokens that the drafter read, other than those of the decoding requests in this step.
    drafter_tokens: int = 0
    prompt_tokens: int = 0


def _along(tokens: np.ndarray) -> np.ndarray:
    """How many of each count's tokens fall on each piece of the line."""
    pieces: np.ndarray = np.minimum(np.maximum(tokens[:, None] - _KNOTS[:-1], 0), _SPANS)
    return pieces


def _terms(work: Work) -> np.ndarray:
    read = work.drafter_tokens + (work.tokens if work.passes else 0)
    front = [1, work.requests, work.passes, work.passes * work.requests, read]
    return np.concatenate([front, _along(np.array([work.tokens + work.prompt_tokens]))[0]])


class Prices:
    def __init__(self) -> None:
        self._early: list[tuple[Work, float]] | None = []
        self._guess(Work(1, 1, 0), 1)

    def observe(self, work: Work, seconds: float) -> None:
        if self._early is None:
            self._correct(work, seconds)
            return
        # The first guess needs a step that is mostly decoding, unless prompts are in all of them.
        self._early.append((work, seconds))
        if work.prompt_tokens + work.drafter_tokens < work.tokens or (
            len(self._early) > _MAX_WAITED
        ):
            early, self._early = self._early, None
            self._guess(work, seconds)
            for earlier in reversed(early):
                self._correct(*earlier)

    def seconds(self, work: Work) -> float:
        return max(float(_terms(work) @ self._state), self._least)

    def with_drafts(self, work: Work, drafts: np.ndarray) -> np.ndarray:
        """The seconds of that step with each number of draft tokens added."""
        added = _along(work.tokens + drafts) - _along(np.array([work.tokens]))
        variance = ((added @ self._covariance[_SLOPES:, _SLOPES:]) * added).sum(axis=1)
        more = added @ self._state[_SLOPES:] - _HOPE * np.sqrt(np.maximum(variance, 0))
        if work.passes:
            more += drafts * self._state[_DRAFTER_TOKEN]
        seconds: np.ndarray = self.seconds(work) + np.maximum(more, 0)
        return seconds

    def _guess(self, work: Work, seconds: float) -> None:
        tokens = work.tokens + work.prompt_tokens
        token = seconds / (tokens + 20)
        step = (seconds - token * tokens) / (1 + 0.1 * work.passes)
        front = [step, token / 10, step / 10, token / 10, token / 10]
        self._state = np.array(front + [token] * len(_SPANS))
        self._covariance = np.diag(np.square(self._state))
        places = np.log(_KNOTS[:-1])
        alike = np.exp(-abs(places[:, None] - places) / 2)
        self._covariance[_SLOPES:, _SLOPES:] = (1.5 * token) ** 2 * alike
        self._least = step / 100

    def _correct(self, work: Work, seconds: float) -> None:
        state, terms = self._state, _terms(work)
        expected, together = float(terms @ state), self._covariance @ terms
        noise = _PROMPT_NOISE if work.prompt_tokens else _NOISE
        error = seconds - expected
        variance = float(terms @ together) + (noise * max(expected, seconds / 2)) ** 2
        drift = _SPEED_DRIFT
        if error**2 > _SURPRISE_SIGMAS**2 * variance:
            # One odd step may be a pause, so it mostly lets the next ones count for more.
            variance, drift = error**2 / 2, 0.1
        state = self._state = state + together * (error / variance)
        state[:_SLOPES] = np.maximum(state[:_SLOPES], 0)
        self._covariance += np.outer(state, state * drift**2) - np.outer(
            together, together / variance
        )
        # Attention's time grows with the contexts, which no term has.
        alone = _DRIFT * state
        alone[_REQUEST] += _DRIFT * expected / max(1, work.requests)
        self._covariance += np.diag(alone**2)
