"""When the trainer may work, how long a round is, and when it pauses. The caller has the clock."""

import math

# Unused time is saved up for this long, for when the engine is idle.
_SAVING_SECONDS = 30

_FIRST_ROUND_STEPS, _LONGEST_ROUND_STEPS = 50, 1600
# A round that gains too little is followed by a longer one, and one that gains by a shorter one.
_ROUND_GROWTH = 1.5
_REJECTIONS_BEFORE_PAUSE = 6
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1800, 8 * 3600
# During a pause, the serving weights are scored this often.
_CHECK_SECONDS = 300
# A score below this share of the usual one means that the traffic has changed.
_CHANGED = 0.9


class TimeShare:
    """A token bucket of seconds, which begins empty and may be overdrawn by one piece of work."""

    def __init__(self, share: float, now: float) -> None:
        self._share, self._updated_at, self._credit = share, now, 0.0

    def allows(self, now: float, engine_is_busy: bool) -> bool:
        """While the engine is busy, only the time that could not be saved any longer is used."""
        self.spend(0, now)
        return self._credit >= (self._share * _SAVING_SECONDS if engine_is_busy else 0)

    def spend(self, seconds: float, now: float) -> None:
        credit = self._credit + self._share * (now - self._updated_at) - seconds
        # A little more than the limit is kept, so that the time between two calls is not lost.
        self._credit, self._updated_at = min(credit, self._share * (_SAVING_SECONDS + 1)), now


class Rounds:
    """A round is some training steps, and then a comparison with the serving weights."""

    def __init__(self) -> None:
        self.steps = 0
        self._length = float(_FIRST_ROUND_STEPS)
        self._rejections = 0
        # A moving average of the serving weights' scores.
        self._usual = 0.0
        self._pause_seconds = _FIRST_PAUSE_SECONDS
        self._paused_until: float | None = None
        self._next_check = -math.inf

    @property
    def is_complete(self) -> bool:
        return self.steps >= self._length

    @property
    def is_paused(self) -> bool:
        return self._paused_until is not None

    def check_is_due(self, now: float) -> bool:
        return now >= self._next_check

    def promote(self, score: float) -> None:
        self.steps, self._rejections, self._usual = 0, 0, score
        self._length = max(_FIRST_ROUND_STEPS, self._length / _ROUND_GROWTH)
        self._pause_seconds = _FIRST_PAUSE_SECONDS

    def reject(self, serving_score: float, now: float) -> None:
        self.steps, self._rejections = 0, self._rejections + 1
        self._length = min(_LONGEST_ROUND_STEPS, self._length * _ROUND_GROWTH)
        if not self._has_changed(serving_score) and self._rejections >= _REJECTIONS_BEFORE_PAUSE:
            self._paused_until, self._next_check = now + self._pause_seconds, now + _CHECK_SECONDS
            self._pause_seconds = min(2 * self._pause_seconds, _LONGEST_PAUSE_SECONDS)

    def check(self, serving_score: float, now: float) -> None:
        """End the pause if its time is up, or if the traffic has changed."""
        assert self._paused_until is not None
        self._next_check = now + _CHECK_SECONDS
        if self._has_changed(serving_score) or now >= self._paused_until:
            self._paused_until, self._rejections = None, 0

    def _has_changed(self, score: float) -> bool:
        changed = score < _CHANGED * self._usual
        self._usual = score if changed or not self._usual else (3 * self._usual + score) / 4
        if changed:
            self._length, self._rejections = _FIRST_ROUND_STEPS, 0
        return changed
