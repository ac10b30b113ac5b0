"""Take examples in, train within the share of time, and offer a candidate that has gained."""

import contextlib
import faulthandler
import gc
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator

from ...errors import DraftgateError
from ...training.trainer.ranks import Ranks
from ...training.trainer.schedule import max_epochs
from ..messages import EXAM_SIZE, MAX_CAPTURED, Candidate, capture_socket
from . import gate
from .candidate import CandidateWeights
from .intake import Captured, Intake
from .link import Link
from .pace import Rounds, TimeShare
from .replay import Replay

_MIN_EXAM_SIZE = 24
# More requests are captured only while fewer than this many batches wait for their first use.
_BACKLOG_BATCHES = 32
_IDLE_SECONDS = 0.05
# A trainer that hangs for this long exits, and is started again.
_HANG_SECONDS = 1800


class OnlineTraining:
    def __init__(self, link: Link, ranks: Ranks) -> None:
        self._link, self._job, self._ranks = link, link.job, ranks
        self._time = TimeShare(self._job.share, time.monotonic())
        # The newest examples, which no weights have trained on.
        self._exam: deque[Captured] = deque()
        # The tokens that may still be trained on. More epochs would learn the examples by heart.
        self._allowance = 0
        self._load_serving_weights()
        self._replay = Replay(self._job.buffer_tokens, self._candidate.state_width)
        self._intake = Intake(capture_socket())
        link.count_wanted = self._count_wanted

    def run(self) -> None:
        while True:
            faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
            self._take_in()
            if self._link.order.serial != self._serial:
                self._reload()
            work = self._next_work()
            paused = self._rounds.is_paused
            self._link.set(state="paused" if paused else "training" if work else "waiting")
            if work and self._time.allows(time.monotonic(), self._link.order.busy):
                with self._timed():
                    work()
            else:
                time.sleep(_IDLE_SECONDS)
            if self._offered:
                self._await_verdict()

    def _load_serving_weights(self) -> None:
        order, models = self._link.order, self._job.models
        self._serial, self._rounds, self._offered = order.serial, Rounds(), False
        # For the target's own MTP layer, the serving checkpoint is the target.
        start = {"start_from": order.serving, "start_name": str(order.serving)}
        with self._timed():
            self._candidate = CandidateWeights(
                models.model_copy(update=start), self._ranks, order.steps_since_new
            )
        self._batch_tokens = self._candidate.batch_tokens

    def _reload(self) -> None:
        """After a rollback or the operator's swap, training goes on from the weights that serve."""
        del self._candidate
        gc.collect()
        self._load_serving_weights()

    def _count_wanted(self) -> int:
        if self._rounds.is_paused:
            hungry = self._rounds.check_is_due(time.monotonic())
        else:
            backlog = self._replay.undrawn_tokens / self._batch_tokens
            hungry = backlog < _BACKLOG_BATCHES or len(self._exam) < _MIN_EXAM_SIZE
        return max(0, MAX_CAPTURED - self._intake.num_open) if hungry else 0

    def _take_in(self) -> None:
        for captured in self._intake.take():
            if (width := captured.states.shape[1]) != self._candidate.state_width:
                raise DraftgateError(
                    f"The engine has {width} values for each token, and the trainer expects "
                    f"{self._candidate.state_width}. Report that, with the names of the models."
                )
            self._link.add(captured_tokens=len(captured.states))
            self._exam.append(captured)
            self._release_exam(keep=EXAM_SIZE)

    def _release_exam(self, keep: int = 0) -> None:
        epochs = max_epochs(new=self._candidate.steps_since_new is not None)
        while len(self._exam) > keep:
            self._replay.add(captured := self._exam.popleft())
            self._allowance += epochs * len(captured.states)
        self._allowance = min(self._allowance, epochs * self._job.buffer_tokens)

    def _next_work(self) -> Callable[[], None] | None:
        rounds, has_exam = self._rounds, len(self._exam) >= _MIN_EXAM_SIZE
        if rounds.is_paused:
            return self._check if has_exam and rounds.check_is_due(time.monotonic()) else None
        if has_exam and rounds.is_complete:
            return self._compare
        return self._step if self._allowance > 0 else None

    def _step(self) -> None:
        if not self._rounds.steps:
            self._candidate.follow_vocabulary(self._replay.examples)
        examples, states = self._replay.draw(self._batch_tokens)
        self._candidate.step(examples, states)
        self._rounds.steps += 1
        self._allowance -= len(states)
        self._link.add(trained_tokens=len(states))

    def _check(self) -> None:
        score = gate.acceptance_length(self._candidate.score_serving(self._exam))
        self._link.set(score=score)
        self._rounds.check(score, time.monotonic())
        self._release_exam()

    def _compare(self) -> None:
        new, old = self._candidate.score(self._exam), self._candidate.score_serving(self._exam)
        new_score, old_score = gate.acceptance_length(new), gate.acceptance_length(old)
        teams = [captured.team for captured in self._exam]
        self._release_exam()
        self._link.set(score=old_score)
        if not gate.passes(new, old, teams, self._job.min_gain):
            self._rounds.reject(old_score, time.monotonic())
            self._link.add(rejected=1)
            return
        shutil.rmtree(self._job.scratch, ignore_errors=True)
        self._candidate.export(self._job.scratch)
        self._rounds.promote(new_score)
        candidate = Candidate(
            folder=self._job.scratch,
            serial=self._serial,
            steps_since_new=self._candidate.steps_since_new,
            acceptance_length=new_score,
            serving_acceptance_length=old_score,
            first_token_acceptance=new[:, 1].sum() / new[:, 0].sum(),
        )
        self._link.set(candidate=candidate)
        self._offered = True

    def _await_verdict(self) -> None:
        while (order := self._link.order).serial == self._serial:
            self._take_in()
            time.sleep(_IDLE_SECONDS)
        self._offered = False
        if order.promoted and order.serial == self._serial + 1:
            self._candidate.promote()
            self._serial = order.serial

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        """Each piece of work ends by reading a result from the device, so this is device time."""
        began = time.monotonic()
        yield
        now = time.monotonic()
        self._time.spend(now - began, now)
        self._link.add(seconds=now - began)
