"""The steps of a training run, in order. Each is saved, and is skipped when the run resumes."""

import contextlib
import logging
import sqlite3
import time
from dataclasses import dataclass

from ..config import Deployment
from ..errors import DraftgateError
from ..measure.launch.launcher import Launcher, run_to_end
from ..measure.tune.schedule import as_time
from ..workloads import open_workload
from ..workloads.selection import Selection
from .checkpoints import fetch_models, identify_target
from .collect import collect
from .environment import trainer_python
from .folder import Budget, Record, TrainingFolder
from .generate import Generation
from .report import describe_data, describe_point
from .requests import Requests
from .resources import allot
from .trainer.examples import Examples
from .trainer.job import EXAMPLES, Job
from .trainer_process import Trainer

logger = logging.getLogger(__name__)

_SAVE_SECONDS = 5


@dataclass
class Pipeline:
    record: Record
    folder: TrainingFolder
    base: Deployment
    launcher: Launcher
    # These three may differ each time that the run resumes.
    budget: Budget
    processes: int | None
    max_cache_bytes: int

    def run(self, selection: Selection) -> None:
        work = self.folder.work
        try:
            examples = Examples(work / EXAMPLES, self.record.options.max_length)
            with contextlib.closing(examples.db):
                self._steps(Requests(examples, self.record.data), selection)
        except (sqlite3.Error, OSError) as error:
            raise DraftgateError(
                f"Cannot write in {work}: {getattr(error, 'strerror', None) or error}. "
                "Check the folder's permissions and free space, and run the command again."
            ) from error
        except KeyboardInterrupt:
            logger.info("The work so far is saved. Run the same command to resume.")
            raise
        finally:
            self._save()

    def _steps(self, requests: Requests, selection: Selection) -> None:
        record, budget, work = self.record, self.budget, self.folder.work
        if record.stage != "reading":
            logger.info("Resuming, with %s of the budget left.", as_time(budget.left))
        # The workload is opened first, so that a wrong path is refused before any download.
        reading = (
            open_workload(record.data.workload, selection) if record.stage == "reading" else None
        )
        with budget.paused():
            models = fetch_models(record, {**self.base.engine, **self.launcher.secrets})
            trainer = Trainer(trainer_python(), self.launcher.environ, self.folder)
        if reading:
            collect(reading, identify_target(models, self.base), requests, record, budget.left)
            record.stage = "generating"
            self._save()

        tokens, longest = requests.tokens(with_waiting=record.stage == "generating")
        job = Job(
            models=models,
            max_length=record.options.max_length,
            learning_rate=record.options.learning_rate,
            seed=record.data.seed,
            work=work,
            checkpoint=self.folder.checkpoint,
            tokens=tokens,
            longest=min(longest, record.options.max_length),
        )
        record.estimate, skip_check = run_to_end(trainer.estimate(job)), self.base.server.skip_check
        resources = allot(record.estimate, work, self.processes, self.max_cache_bytes, skip_check)
        record.processes = resources.processes
        job.models.has_hidden_states = record.estimate.target_bytes > 0
        job.max_cache_bytes, job.spread = resources.cache_bytes, resources.spread
        logger.info("%s", resources.description)

        if record.stage == "generating":
            self._generate(requests)
        else:
            self._count_examples(requests)
        for line in describe_data(record):
            logger.info("%s", line)

        job.deadline = time.time() + budget.left
        logger.info("Training for up to %s.", as_time(budget.left))
        run_to_end(trainer.train(job, record.processes, self._show_progress))
        if not job.checkpoint.exists():  # A signal stopped the trainer, but not this process.
            raise KeyboardInterrupt
        record.stage = "trained"

    def _generate(self, requests: Requests) -> None:
        if requests.count_waiting():
            generation = Generation(requests, self.record, self.budget, self._save)
            run_to_end(generation.run(self.base, self.launcher, self.folder))
        self._count_examples(requests, out_of_time=requests.count_waiting() > 0)
        for request in requests.waiting():
            self.record.leave_out("requests that the budget had no room for", request.turns[0])
        requests.write_held_out(self.folder.held_out)
        self.record.stage = "training"
        self._save()

    def _count_examples(self, requests: Requests, out_of_time: bool = False) -> None:
        record, examples = self.record, requests.examples
        record.training, record.held_out = examples.size(False), examples.size(True)
        record.cut, record.too_long = examples.over_max_length()
        record.trained_by_key, record.too_long_by_key = requests.count_by_key(
            record.options.max_length
        )
        if not (record.training.examples and record.held_out.examples):
            fix = "Give it a larger workload, and another --out."
            fix = "Run the command with a larger --budget." if out_of_time else fix
            fix = "Raise --max-length." if record.too_long else fix
            lines = " ".join(describe_data(record, warn=False))
            raise DraftgateError(f"There are too few examples to train and evaluate. {lines} {fix}")

    def _show_progress(self) -> None:
        record, shown = self.record, len(self.record.progress.curve)
        record.progress = self.folder.read_progress() or record.progress
        for point in record.progress.curve[shown:]:
            logger.info("%s. Up to %s more.", describe_point(point), as_time(self.budget.left))
        if self.budget.spent - record.seconds > _SAVE_SECONDS:
            self._save()

    def _save(self) -> None:
        self.record.seconds = self.budget.spent
        self.folder.save_record(self.record)
