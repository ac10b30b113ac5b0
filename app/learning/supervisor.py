"""In the API process: follow the folder, or else run the trainer and act on what it finds.

No error in here ends the gateway. It is logged and counted, and the work starts again later.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

from ..engine.engine import Engine
from ..errors import DraftgateError
from ..metrics import Metrics
from ..swap.checkpoint import Fingerprint
from ..utils.text import printable
from .folder import Entry
from .messages import Candidate, Job, Order, Report
from .plan import LearningPlan
from .probation import Probation
from .selection import Selection
from .trainer_process import TrainerProcess

logger = logging.getLogger(__name__)

_FOLLOW_SECONDS = 2
_ORDER_SECONDS = 0.1
# The wait after a failure doubles each time, and starts again after a run of the longest wait.
_FIRST_WAIT, _LONGEST_WAIT = 10, 1800


class Supervisor:
    def __init__(self, plan: LearningPlan, engine: Engine, metrics: Metrics) -> None:
        _require_swaps(engine)
        self._plan, self._folder, self._index = plan, plan.folder, plan.index
        self._engine, self._swapper = engine, engine.swapper
        self._metrics, self._live = metrics.learning, metrics.speculation
        self._metrics.state = "starting"
        self._selection, self._probation = Selection(), Probation()
        # What the folder said to serve when it was last followed.
        self._followed = plan.deployment.drafter.model
        self._leads = False
        self._origin: Fingerprint | None = None
        # See `Order`.
        self._serial, self._promoted = 0, False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enter this once the engine has started."""
        _require_swaps(self._engine)
        if (current := self._index.current) is None:
            self._origin = self._swapper.current
        elif current.checkpoint is None:  # A new head starts at K=0.
            await self._engine.speculation.expect_acceptance(0)
        self._engine.capture_with(self._selection.choose)
        self._swapper.on_manual = self._keep_operators_choice
        task = asyncio.create_task(self._run())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def _run(self) -> None:
        wait = _FIRST_WAIT
        while True:
            began = time.monotonic()
            try:
                await self._follow_until_leading()
                await self._lead()
            except Exception as error:
                wait = _FIRST_WAIT if time.monotonic() - began > _LONGEST_WAIT else wait
                self._selection.wanted, self._metrics.state = 0, "failed"
                self._note_failure(error, f"Serving goes on, and learning resumes in {wait} s.")
            await asyncio.sleep(wait)
            wait = min(2 * wait, _LONGEST_WAIT)

    def _note_failure(self, error: Exception, consequence: str) -> None:
        self._metrics.errors += 1
        trace = None if isinstance(error, DraftgateError) else error
        logger.error("Learning failed. %s %s", printable(str(error)), consequence, exc_info=trace)

    async def _follow_until_leading(self) -> None:
        while not self._leads:
            # The lock is taken first, so the index that is read then is the last learner's last.
            leads = bool(self._plan.needs) and await asyncio.to_thread(self._folder.try_to_lead)
            if (index := await asyncio.to_thread(self._folder.read)) is None:
                raise DraftgateError(f"{self._folder.path} has been emptied. Restart the gateway.")
            if (serving := self._folder.serving(index)) != self._followed:
                async with self._swapper.lock:
                    await self._swapper.promote(serving or index.target)
            self._index, self._followed, self._leads = index, serving, leads
            if not leads:
                self._metrics.state = "following"
                await asyncio.sleep(_FOLLOW_SECONDS)

    async def _lead(self) -> None:
        settings, needs = self._plan.deployment.server, self._plan.needs
        assert needs is not None
        self._metrics.state = "starting"
        async with self._swapper.lock:  # An earlier failure may have kept this from the folder.
            await self._keep_serving_weights()
            scratch = await asyncio.to_thread(self._folder.new_scratch)
        job = Job(
            models=await asyncio.to_thread(self._plan.models),
            scratch=scratch,
            share=settings.learn_share,
            min_gain=settings.learn_min_gain,
            buffer_tokens=needs.buffer_tokens,
            device_bytes=needs.device_bytes,
        )
        answers = await self._engine.speculation.call_workers("release_reserve")
        async with TrainerProcess.running(job, next(filter(None, answers))) as trainer:
            ordering = asyncio.create_task(self._send_orders(trainer))
            try:
                while True:
                    await self._act_on(await trainer.next_report())
            finally:
                ordering.cancel()

    async def _send_orders(self, trainer: TrainerProcess) -> None:
        sent = None
        while True:
            current, weights = self._index.current, self._swapper.current
            assert weights is not None
            order = Order(
                busy=self._engine.busy,
                serial=self._serial,
                serving=self._folder.path / current.name if current else weights.folder,
                promoted=self._promoted,
                steps_since_new=current.steps_since_new if current else None,
            )
            if order != sent:
                trainer.send(sent := order)
            await asyncio.sleep(_ORDER_SECONDS)

    async def _act_on(self, report: Report) -> None:
        metrics = self._metrics
        metrics.state, self._selection.wanted = report.state, report.wanted
        metrics.seconds += report.seconds
        metrics.captured_tokens += report.captured_tokens
        metrics.trained_tokens += report.trained_tokens
        metrics.swaps["rejected"] += report.rejected
        if report.score is not None:
            metrics.record_score(report.score)
        async with self._swapper.lock:
            if self._probation.has_failed(self._live.first_tokens):
                await self._roll_back()
            # Otherwise the weights that it has beaten no longer serve.
            if report.candidate and report.candidate.serial == self._serial:
                await self._promote(report.candidate)

    async def _promote(self, candidate: Candidate) -> None:
        logger.info(
            "On fresh requests, a candidate has an acceptance length of %.2f, against %.2f.",
            candidate.acceptance_length,
            candidate.serving_acceptance_length,
        )
        folder, index = self._folder, self._index
        place = await asyncio.to_thread(folder.take, index, candidate.folder)
        weights = await self._swapper.promote(str(place), candidate.first_token_acceptance)
        self._probation.restart(self._live.first_tokens, on_probation=True)
        self._metrics.record_score(candidate.acceptance_length)
        await asyncio.to_thread(folder.add, index, place, weights.hash, candidate.steps_since_new)
        self._serial, self._promoted = self._serial + 1, True

    async def _roll_back(self) -> None:
        logger.warning("Live acceptance has fallen since the last promotion, so that is undone.")
        await self._swapper.undo("rolled_back")
        await self._after_change()

    async def _keep_operators_choice(self) -> None:
        """A follower serves it only until the learner's next promotion."""
        try:
            if self._leads:
                await self._after_change()
        except DraftgateError as error:
            self._note_failure(error, "A restart would not serve the weights that serve now.")

    async def _after_change(self) -> None:
        self._probation.restart(self._live.first_tokens, on_probation=False)
        try:
            await self._keep_serving_weights()
        finally:
            self._serial, self._promoted = self._serial + 1, False

    async def _keep_serving_weights(self) -> None:
        """Have the folder name the weights that serve, for the trainer, replicas and a restart."""
        folder, index, weights = self._folder, self._index, self._swapper.current
        assert weights is not None
        if entry := next((one for one in index.checkpoints if self._holds(one, weights)), None):
            await asyncio.to_thread(folder.serve, index, entry)
        elif self._is_origin(weights):
            await asyncio.to_thread(folder.serve, index, None)
        else:
            place = await asyncio.to_thread(folder.copy_in, index, weights.folder)
            await asyncio.to_thread(folder.add, index, place, weights.hash, None)

    def _holds(self, entry: Entry, weights: Fingerprint) -> bool:
        return entry.checkpoint == weights.hash or self._folder.path / entry.name == weights.folder

    def _is_origin(self, weights: Fingerprint) -> bool:
        """An origin's files may have been replaced since the start, so its name is not enough."""
        if self._origin is not None:
            return weights.hash == self._origin.hash
        return weights.name == (self._index.origin or self._index.target)


def _require_swaps(engine: Engine) -> None:
    if obstacle := engine.swapper.obstacle:
        raise DraftgateError(
            f"The drafter cannot learn, because {obstacle}. Change that, or remove --learn."
        )
