"""Train until the deadline, evaluate and save on the way, and export the best weights."""

import shutil
import threading
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ...errors import DraftgateError
from ...utils.files import write_text
from .acceptance import Acceptance
from .batches import Batch, grouped
from .estimate import batch_tokens
from .examples import Examples
from .job import EXAMPLES, PROGRESS, Evaluation, Job, Progress
from .methods import TRAINEES
from .ranks import Ranks
from .schedule import Schedule
from .target import HiddenStateCache, Target, save

_EVALUATIONS = 8
# The first evaluation takes examples until it has used this share of the time.
_EVALUATION_SHARE = 0.04
_SAVE_SECONDS = 120
# Of the time between saves, for a drafter that takes long to write.
_SAVE_SHARE = 0.05
_EXIT_SECONDS = 5


class Training:
    def __init__(self, job: Job, ranks: Ranks, stop: threading.Event) -> None:
        self._job, self._ranks, self._stop = job, ranks, stop
        self._state = job.work / "state.pt"
        self._examples = Examples(job.work / EXAMPLES, job.options.max_length)
        torch.manual_seed(job.seed)  # Every process begins with the same weights.
        self._trainee = TRAINEES[job.options.method](job, self._examples.training())
        self._trainee.model.to(ranks.device)
        self._trained = self._trainee.trained()
        self._optimizer = torch.optim.AdamW(
            self._trained.values(), betas=(0.9, 0.95), weight_decay=0.01, fused=True
        )
        self._progress = self._resume() or Progress(batch_tokens=batch_tokens(ranks))
        torch.manual_seed(hash((job.seed, ranks.rank, self._progress.step)))

        lengths = sorted(self._examples.lengths(held_out=False).items(), key=lambda pair: pair[1])
        self._batches = grouped(dict(lengths), self._progress.batch_tokens)
        self._held_out = grouped(self._examples.lengths(held_out=True), self._progress.batch_tokens)
        width = self._trainee.model.get_input_embeddings().embedding_dim
        self._schedule = Schedule.of(job, len(self._batches), width)
        self._cache = None
        if (layers := self._trainee.target_layers) is not None:
            target, folder = Target(job, layers, ranks.device), job.work / "hidden-states"
            self._cache = HiddenStateCache(target, folder, job.max_cache_bytes, ranks.count)
        self._losses: list[float] = []
        self._evaluation_seconds = self._save_seconds = 0.0
        self._saved_at = time.monotonic()

    def run(self) -> None:
        """It returns early if it is asked to stop, with its state saved and no checkpoint."""
        progress, first = self._progress, self._ranks.is_first
        if first and not progress.curve:
            self._evaluate()
        if not progress.step and self._ranks.as_on_first(self._seconds_left() <= 0):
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
            progress.done, stopping = self._ranks.as_on_first((done, self._stop.is_set()))
            if first and due:
                self._evaluate()
            if first and (due or stopping or self._save_is_due()):
                self._save()
        if first and progress.done == 1:
            self._export()

    @property
    def _best(self) -> Path:
        """It has its step's name, so that after a kill the saved curve still has its weights."""
        return self._job.work / f"best-{self._progress.best.step}.pt"

    def _step(self) -> None:
        progress = self._progress
        number = self._schedule.batch(progress.batches + self._ranks.rank)
        batch, states = self._batch(self._batches[number])
        with self._autocast():
            loss = self._trainee.loss(batch, states)
        loss.backward()
        self._ranks.average_gradients(self._trained.values())
        if not torch.nn.utils.clip_grad_norm_(self._trained.values(), 1.0).isfinite():
            raise DraftgateError(
                f"The gradient at step {progress.step + 1} is not a number. "
                "Train again with a lower --learning-rate."
            )
        for group in self._optimizer.param_groups:
            group["lr"] = self._schedule.learning_rate(progress.step, progress.done)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._losses.append(loss.item())
        progress.step += 1
        progress.batches += self._ranks.count

    def _evaluate(self) -> None:
        progress, began = self._progress, time.monotonic()
        allowed = _EVALUATION_SHARE * self._seconds_left()
        acceptance, losses, examples = Acceptance(self._trainee.positions), [], 0
        for numbers in self._held_out:
            batch, states = self._batch(numbers)
            with torch.no_grad(), self._autocast():
                loss, drafts = self._trainee.evaluate(batch, states)
            losses.append(loss)
            rows = drafts[: sum(batch.lengths)].cpu().split(batch.lengths)
            for example, own in zip(batch.examples, rows, strict=True):
                acceptance.add(example, own.numpy())
            examples += len(numbers)
            late = not progress.curve and time.monotonic() - began > allowed
            if late or examples == progress.evaluated_examples:
                break
        progress.evaluated_examples = examples
        point = Evaluation(
            step=progress.step,
            epochs=progress.batches / len(self._batches),
            seconds=progress.seconds,
            training_loss=fmean(self._losses) if self._losses else None,
            loss=fmean(losses),
            acceptance=acceptance.by_position,
        )
        self._losses.clear()
        progress.curve.append(point)
        self._evaluation_seconds = time.monotonic() - began
        if progress.best is point:
            save(self._weights(), self._best)
        self._publish()

    def _batch(self, numbers: list[int]) -> tuple[Batch, torch.Tensor | None]:
        examples = [self._examples.get(number) for number in numbers]
        batch = Batch(f"{numbers[0]}-{len(numbers)}", examples, self._ranks.device)
        return batch, self._cache.get(batch) if self._cache else None

    def _autocast(self) -> Any:
        return torch.autocast(self._ranks.device.type, torch.bfloat16, enabled=self._ranks.on_gpu)

    def _seconds_left(self) -> float:
        """For steps: the last evaluation, the last save and the export come after them."""
        closing = self._evaluation_seconds + 3 * self._save_seconds + _EXIT_SECONDS
        return self._job.deadline - time.time() - closing

    def _save_is_due(self) -> bool:
        interval = max(_SAVE_SECONDS, self._save_seconds / _SAVE_SHARE)
        return time.monotonic() - self._saved_at > interval

    def _save(self) -> None:
        began = time.monotonic()
        self._progress.peak_memory_bytes = self._ranks.peak_memory_bytes()
        state = {"weights": self._weights(), "optimizer": self._optimizer.state_dict()}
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
        self._trainee.model.load_state_dict(state["weights"], strict=False)
        self._optimizer.load_state_dict(state["optimizer"])
        return Progress.model_validate(state["progress"])

    def _weights(self) -> dict[str, torch.Tensor]:
        return {name: one.detach() for name, one in self._trained.items()}

    def _export(self) -> None:
        partial = self._job.work / "checkpoint"
        shutil.rmtree(partial, ignore_errors=True)
        self._trainee.model.load_state_dict(
            torch.load(self._best, map_location="cpu"), strict=False
        )
        self._trainee.export(partial)
        self._publish()
        partial.rename(self._job.checkpoint)
