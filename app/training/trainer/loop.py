"""Train until the deadline, evaluate and save on the way, and export the best weights."""

import shutil
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch

from ...errors import DraftgateError
from ...utils.files import write_text
from .batches import Batch, grouped
from .examples import Examples
from .job import EXAMPLES, PROGRESS, Evaluation, Job, Progress
from .learner import TRAINEES, Learner
from .ranks import Ranks
from .schedule import Schedule
from .target import HiddenStateCache, Target, save

_EVALUATIONS = 8
# The first evaluation takes examples until it has used this share of the time that is left.
_EVALUATION_SHARE = 0.04
# The state is saved this often, or less often if saving would take over this share of the time.
_SAVE_SECONDS, _SAVE_SHARE = 120, 0.05
_EXIT_SECONDS = 5


class Training:
    def __init__(self, job: Job, ranks: Ranks, stop: threading.Event) -> None:
        self._job, self._ranks, self._stop = job, ranks, stop
        self._state = job.work / "state.pt"
        self._examples = Examples(job.work / EXAMPLES, job.max_length)
        torch.manual_seed(job.seed)  # Every rank must begin with the same weights.
        trainee = TRAINEES[job.models.method](job.models, self._examples.training())
        self._learner = Learner(trainee, ranks)
        self._progress = self._resume() or Progress(batch_tokens=ranks.batch_tokens)
        torch.manual_seed(hash((job.seed, ranks.rank, self._progress.step)))

        lengths = sorted(self._examples.lengths(held_out=False).items(), key=lambda pair: pair[1])
        self._batches = grouped(dict(lengths), self._progress.batch_tokens)
        self._held_out = grouped(self._examples.lengths(held_out=True), self._progress.batch_tokens)
        hidden_size = trainee.model.get_input_embeddings().embedding_dim
        self._schedule = Schedule.of(job, len(self._batches), hidden_size)
        self._cache = None
        if trainee.target_layers is not None:
            target = Target(job.models, trainee.target_layers, ranks.device, job.spread)
            folder = job.work / "hidden-states"
            self._cache = HiddenStateCache(target, folder, job.max_cache_bytes, ranks.count)
        self._losses: list[float] = []
        self._evaluation_seconds = self._save_seconds = 0.0
        self._saved_at = time.monotonic()

    def run(self) -> None:
        """If it is asked to stop, it saves its state and returns without a checkpoint."""
        progress, first = self._progress, self._ranks.is_first
        if first and not progress.curve:
            self._evaluate()
        if not progress.step and self._ranks.broadcast(self._seconds_left() <= 0):
            raise DraftgateError(
                "The budget ran out before the first step. Run the command with a larger --budget."
            )
        stopping, ticked = False, time.monotonic()
        while progress.done < 1 and not stopping:
            self._step()
            seconds, ticked = time.monotonic() - ticked, time.monotonic()
            progress.seconds += seconds
            done = self._schedule.advance(
                progress.done, progress.batches, seconds, self._seconds_left()
            )
            due = int(done * _EVALUATIONS) > int(progress.done * _EVALUATIONS)
            progress.done, stopping = self._ranks.broadcast((done, self._stop.is_set()))
            if first and due:
                self._evaluate()
            if first and (due or stopping or self._save_is_due()):
                self._save()
        if first and progress.done == 1:
            self._export()

    @property
    def _best(self) -> Path:
        """The name has the step, so a newer best never overwrites the one in the saved state."""
        return self._job.work / f"best-{self._progress.best.step}.pt"

    def _step(self) -> None:
        progress = self._progress
        number = self._schedule.batch(progress.batches + self._ranks.rank)
        rate = self._schedule.learning_rate(progress.step, progress.done)
        self._losses.append(self._learner.step(self._batch(self._batches[number]), rate))
        progress.step += 1
        progress.batches += self._ranks.count

    def _evaluate(self) -> None:
        progress, began = self._progress, time.monotonic()
        loss, acceptance = self._learner.evaluate(self._evaluated_batches())
        point = Evaluation(
            step=progress.step,
            epochs=progress.batches / len(self._batches),
            seconds=progress.seconds,
            training_loss=fmean(self._losses) if self._losses else None,
            loss=loss,
            acceptance=acceptance,
        )
        self._losses.clear()
        progress.curve.append(point)
        self._evaluation_seconds = time.monotonic() - began
        if progress.best is point:
            save(self._learner.weights(), self._best)
        self._publish()

    def _evaluated_batches(self) -> Iterator[Batch]:
        """The first evaluation takes as many as it has time for, and later ones take the same."""
        progress, examples = self._progress, 0
        deadline = time.monotonic() + _EVALUATION_SHARE * self._seconds_left()
        for numbers in self._held_out:
            yield self._batch(numbers)
            examples += len(numbers)
            late = not progress.curve and time.monotonic() > deadline
            if late or examples == progress.evaluated_examples:
                break
        progress.evaluated_examples = examples

    def _batch(self, numbers: list[int]) -> Batch:
        batch = Batch([self._examples.get(number) for number in numbers], self._ranks.device)
        if self._cache is None:
            return batch
        return replace(batch, states=self._cache.get(f"{numbers[0]}-{len(numbers)}", batch))

    def _seconds_left(self) -> float:
        """The time left for steps, less what the last evaluation, save and export will take."""
        closing = self._evaluation_seconds + 3 * self._save_seconds + _EXIT_SECONDS
        return self._job.deadline - time.time() - closing

    def _save_is_due(self) -> bool:
        interval = max(_SAVE_SECONDS, self._save_seconds / _SAVE_SHARE)
        return time.monotonic() - self._saved_at > interval

    def _save(self) -> None:
        began = time.monotonic()
        self._progress.peak_memory_bytes = self._ranks.peak_memory_bytes()
        state = {
            "weights": self._learner.weights(),
            "optimizer": self._learner.optimizer.state_dict(),
        }
        save(state | {"progress": self._progress.model_dump()}, self._state)
        for outdated in {*self._job.work.glob("best-*.pt")} - {self._best}:
            outdated.unlink()
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - began
        self._publish()

    def _publish(self) -> None:
        write_text(self._job.work / PROGRESS, self._progress.model_dump_json())

    def _resume(self) -> Progress | None:
        if not self._state.exists():
            return None
        state = torch.load(self._state, map_location="cpu")
        self._learner.load_weights(state["weights"])
        self._learner.optimizer.load_state_dict(state["optimizer"])
        return Progress.model_validate(state["progress"])

    def _export(self) -> None:
        partial = self._job.work / "checkpoint"
        shutil.rmtree(partial, ignore_errors=True)
        self._learner.load_weights(torch.load(self._best, map_location="cpu"))
        self._learner.export(partial)
        self._publish()
        partial.rename(self._job.checkpoint)
