"""The order of a training run. Every stage is saved, and skipped if it was done before."""

import contextlib
import logging
import sqlite3
import time
from dataclasses import dataclass

from drafters.checkpoint.checkpoint import load_checkpoint
from drafters.checkpoint.source import Broken, Folder, Unreadable

from ..config import Deployment
from ..errors import DraftgateError, UsageError
from ..measure.launch.launcher import Launcher, run_to_end
from ..measure.tune.schedule import as_time
from ..workloads import open_workload
from .budget import Budget
from .checkpoints import local_folder
from .collect import Target, collect
from .environment import trainer_python
from .folder import TrainingFolder
from .generate import Generation
from .record import Record
from .report import describe_data, describe_point
from .requests import Requests
from .resources import Resources, allot
from .trainer.examples import Examples
from .trainer.job import EXAMPLES, Job
from .trainer_process import Trainer

logger = logging.getLogger(__name__)

_SAVE_SECONDS = 5


@dataclass(frozen=True)
class Limits:
    """A resumption may change these."""

    seconds: float
    began: float
    processes: int | None
    max_cache_bytes: int


class TrainingRun:
    def __init__(
        self,
        record: Record,
        folder: TrainingFolder,
        base: Deployment,
        launcher: Launcher,
        limits: Limits,
    ) -> None:
        self._record, self._folder, self._limits = record, folder, limits
        self._base, self._launcher = base, launcher
        self._budget = Budget(limits.seconds, limits.began, record, folder)
        self._shown, self._saved_at = len(record.progress.curve), time.monotonic()

    def run(self) -> None:
        record, work = self._record, self._folder.work
        try:
            examples = Examples(work / EXAMPLES, record.options.max_length)
            with contextlib.closing(examples.db):
                self._stages(Requests(examples, record.data))
        except (sqlite3.Error, OSError) as error:
            raise DraftgateError(
                f"Cannot write in {work}: {getattr(error, 'strerror', None) or error}. "
                "Check the folder's rights and free space, and run the command again."
            ) from error
        except KeyboardInterrupt:
            logger.info("The work so far is saved. Run the same command to resume.")
            raise
        finally:
            self._budget.save()

    def _stages(self, requests: Requests) -> None:
        record = self._record
        if record.stage != "reading":
            logger.info("Resuming, with %s of the budget left.", as_time(self._budget.seconds_left))
        reading = open_workload(record.data.workload) if record.stage == "reading" else None
        with self._budget.paused():
            job = self._job()
            trainer = Trainer(trainer_python(), self._launcher.environ, self._folder)
        if reading:
            collect(reading, self._target(job), requests, record, self._budget.seconds_left)
            record.stage = "generating"
            self._budget.save()

        tokens, longest = requests.tokens(with_waiting=record.stage == "generating")
        job.tokens, job.longest = tokens, min(longest, record.options.max_length)
        record.estimate = run_to_end(trainer.estimate(job))
        resources = self._allot()

        if record.stage == "generating":
            if requests.count_waiting():
                generation = Generation(requests, record, self._folder, self._budget)
                run_to_end(generation.run(self._base, self._launcher))
            self._close_data(requests)
        else:
            self._measure(requests.examples)
        for line in describe_data(record):
            logger.info("%s", line)

        job.max_cache_bytes, job.spread = resources.cache_bytes, resources.spread
        job.deadline = time.time() + self._budget.seconds_left
        logger.info("Training for up to %s.", as_time(self._budget.seconds_left))
        run_to_end(trainer.train(job, resources.processes, self._follow))
        if not job.checkpoint.exists():  # The trainer alone got a signal.
            raise KeyboardInterrupt
        record.stage = "trained"

    def _job(self) -> Job:
        record, engine = self._record, {**self._base.engine, **self._launcher.secrets}
        token = engine.get("hf_token")
        hub = {"cache_dir": engine.get("download_dir"), "token": token}
        start_from = record.options.start_from
        return Job(
            options=record.options,
            target_name=record.data.model,
            target=local_folder(record.data.model, revision=engine.get("revision"), **hub),
            start_from=local_folder(start_from, **hub) if start_from else None,
            trust_remote_code=bool(engine.get("trust_remote_code")),
            seed=record.data.seed,
            work=self._folder.work,
            checkpoint=self._folder.checkpoint,
        )

    def _target(self, job: Job) -> Target:
        try:
            vocabulary = load_checkpoint(Folder(str(job.target))).number("vocab_size")
        except (Broken, Unreadable) as error:
            raise UsageError(str(error)) from error
        served = self._base.engine.get("served_model_name") or []
        names = [job.target_name, *([served] if isinstance(served, str) else served)]
        return Target(names, vocabulary or 1 << 31)

    def _allot(self) -> Resources:
        record, limits, skip_check = self._record, self._limits, self._base.server.skip_check
        assert record.estimate is not None
        resources = allot(
            record.estimate, self._folder.work, limits.processes, limits.max_cache_bytes, skip_check
        )
        record.processes = resources.processes
        logger.info("%s", resources.description)
        return resources

    def _close_data(self, requests: Requests) -> None:
        record, waiting = self._record, requests.count_waiting()
        self._measure(requests.examples, out_of_time=waiting > 0)
        record.leave_out("requests that the budget had no room for", waiting)
        requests.write_held_out(self._folder.held_out)
        record.stage = "training"
        self._budget.save()

    def _measure(self, examples: Examples, out_of_time: bool = False) -> None:
        record = self._record
        record.training, record.held_out = examples.size(False), examples.size(True)
        record.cut, record.too_long = examples.over_max_length()
        if not (record.training.examples and record.held_out.examples):
            fix = "Give it a larger workload, and another --out."
            fix = "Run the command with a larger --budget." if out_of_time else fix
            fix = "Raise --max-length." if record.too_long else fix
            lines = " ".join(describe_data(record, warn=False))
            raise DraftgateError(f"There are too few examples to train and evaluate. {lines} {fix}")

    def _follow(self) -> None:
        progress = self._record.progress = self._folder.read_progress() or self._record.progress
        for point in progress.curve[self._shown :]:
            logger.info("%s. Up to %s more.", describe_point(point), self._time_left())
        self._shown = len(progress.curve)
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self._budget.save()
            self._saved_at = time.monotonic()

    def _time_left(self) -> str:
        return as_time(self._budget.seconds_left)
