"""The order of the batches, the learning rate, and when training ends."""

import functools
import math
import random
from dataclasses import dataclass

from .job import Job

_WARM_UP_STEPS = 20
# With little data and much time, more epochs would only learn the examples by heart.
_MAX_EPOCHS_NEW, _MAX_EPOCHS_CONTINUED = 20, 4
_RATE_NEW_EAGLE3, _RATE_NEW_BLOCK, _RATE_CONTINUED = 8e-4, 1.5e-3, 1.5e-4
# A whole model has more to lose. At a head's rate, SmolLM2-135M drafted worse than before.
_RATE_DRAFT_MODEL = 2e-5
# Those rates suit this hidden size. A larger model needs a lower rate.
_HIDDEN_SIZE = 576


def peak_rate(method: str, new: bool, hidden_size: int) -> float:
    rate = _RATE_NEW_EAGLE3 if method == "eagle3" else _RATE_NEW_BLOCK
    rate = rate if new else _RATE_CONTINUED
    rate = _RATE_DRAFT_MODEL if method == "draft-model" else rate
    return rate * math.sqrt(_HIDDEN_SIZE / hidden_size)


def max_epochs(new: bool) -> int:
    return _MAX_EPOCHS_NEW if new else _MAX_EPOCHS_CONTINUED


def warm_up(step: int) -> float:
    return min(1, (step + 1) / _WARM_UP_STEPS)


@dataclass(frozen=True)
class Schedule:
    batches_per_epoch: int
    max_epochs: int
    peak_rate: float
    seed: int

    @classmethod
    def of(cls, job: Job, batches: int, hidden_size: int) -> "Schedule":
        new = job.models.start_from is None and job.models.method != "mtp"
        rate = job.learning_rate or peak_rate(job.models.method, new, hidden_size)
        return cls(batches, max_epochs(new), rate, job.seed)

    def batch(self, count: int) -> int:
        """The number of the batch to train on after `count` batches."""
        epoch, place = divmod(count, self.batches_per_epoch)
        return _order(self.batches_per_epoch, self.seed, epoch)[place]

    def advance(self, done: float, batches: int, seconds: float, seconds_left: float) -> float:
        """The share that is done after a step of `seconds`: by time or by epochs, if that is more.

        The rest is spread over the time that is left, so a resumed run may have a new budget.
        """
        by_time = done + (1 - done) * seconds / (seconds + max(0, seconds_left))
        return min(1, max(by_time, batches / (self.max_epochs * self.batches_per_epoch)))

    def learning_rate(self, step: int, done: float) -> float:
        return self.peak_rate * warm_up(step) * (1 - done)


@functools.lru_cache(1)
def _order(batches: int, seed: int, epoch: int) -> list[int]:
    order = random.Random(f"{seed} {epoch}").sample(range(batches), batches)
    if epoch == 0:  # The last batch has the longest examples, so a lack of memory shows at once.
        order.insert(0, order.pop(order.index(batches - 1)))
    return order
