"""The API process's part of a swap: every worker of every engine takes the weights, or none."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig

from ..errors import DraftgateError, RequestError
from ..metrics.learning import LearningMetrics, Outcome
from ..speculation import platform
from ..speculation.scheduler_rpc import SchedulerRPC
from ..speculation.settings import HookSettings
from ..utils.hub import cached_folder, local_folder
from ..utils.text import printable
from .checkpoint import Fingerprint, fingerprint
from .prefix_cache import StalePrefixes

logger = logging.getLogger(__name__)

_OUTCOMES = {"promoted": "promoted", "rolled_back": "rolled back", "manual": "set by the operator"}


class Swapper:
    def __init__(self, config: VllmConfig, method: str, engines: SchedulerRPC) -> None:
        self._config, self._method, self._engines = config, method, engines
        self._metrics: LearningMetrics | None = None
        # Hold this around `promote` and `undo`.
        self.lock = asyncio.Lock()
        self.stale_prefixes = StalePrefixes()
        # None until the start, and for a drafter whose weights are not known.
        self.current: Fingerprint | None = None
        self.previous: Fingerprint | None = None
        # Why no swap is possible, as a clause that follows "because".
        self.obstacle = self._find_obstacle()
        # Called under the lock, after a swap or an undo that the operator asked for.
        self.on_manual: Callable[[], Awaitable[None]] | None = None

    async def start(self, metrics: LearningMetrics) -> None:
        """Read the checkpoint that the engine has loaded."""
        self._metrics = metrics
        if not platform.has_drafter_weights(self._config):
            return
        model, load = self._config.speculative_config.draft_model_config, self._config.load_config
        try:
            if load.load_format == "dummy":
                raise DraftgateError("They are random.")
            folder = cached_folder(model.model, model.revision, load.download_dir)
            self.current = await self._read(model.model, folder)
        except Exception as error:  # vLLM reads more formats, and this must never stop a start.
            logger.info("The drafter's weights have no hash. %s", printable(str(error)))
            self.obstacle = self.obstacle or "the running drafter's checkpoint cannot be read"
        else:
            metrics.checkpoint = self.current.hash
            logger.info("The drafter's checkpoint is %s.", self.current.hash)

    def describe(self) -> dict[str, Any]:
        def named(weights: Fingerprint | None) -> dict[str, str | None]:
            name, digest = (weights.name, weights.hash) if weights else (None, None)
            return {"model": name, "checkpoint": digest}

        previous = named(self.previous) if self.previous else None
        return {"version": 1, "method": self._method, **named(self.current), "previous": previous}

    async def set_by_operator(self, name: str | None) -> None:
        """Swap to a folder or a hub repository, or with None to the weights before these."""
        if self.obstacle:
            hint = "Change the deployment, and restart the gateway."
            raise RequestError(409, f"No swap is possible, because {self.obstacle}. {hint}")
        if name is None and self.previous is None:
            raise RequestError(409, "There has been no swap since the start. Name a checkpoint.")
        try:
            new = None if name is None else await self._read_fitting(name)
            async with self.lock:
                await (self._swap(new, "manual", None) if new else self.undo("manual"))
                if self.on_manual is not None:
                    await self.on_manual()
        except DraftgateError as error:
            assert self._metrics is not None
            self._metrics.swaps["rejected"] += 1
            logger.warning("A swap was refused. %s", printable(str(error)))
            raise RequestError(400, f"{error} The old weights keep serving.", "model") from error

    async def promote(self, name: str, acceptance: float | None = None) -> Fingerprint:
        """`acceptance` is the rate to expect at a draft's first position, if that is known."""
        await self._swap(new := await self._read_fitting(name), "promoted", acceptance)
        return new

    async def undo(self, outcome: Outcome) -> None:
        """The workers have kept the previous weights, so their files may be gone."""
        assert self.previous is not None
        await self._load("load_previous_drafter")
        await self._announce(self.previous, outcome, None)

    async def _read(self, name: str, folder: Path) -> Fingerprint:
        layers = self._config.model_config.get_total_num_hidden_layers()
        return await asyncio.to_thread(fingerprint, name, folder, self._method, layers)

    async def _read_fitting(self, name: str) -> Fingerprint:
        hub = {"cache_dir": self._config.load_config.download_dir}
        hub["token"] = self._config.model_config.hf_token
        new = await self._read(name, await asyncio.to_thread(local_folder, name, **hub))
        assert self.current is not None
        if difference := next(new.differences(self.current), None):
            raise DraftgateError(
                f"{name} does not fit, because {difference}. "
                "To serve a drafter of another shape, restart the gateway with it."
            )
        return new

    async def _swap(self, new: Fingerprint, outcome: Outcome, acceptance: float | None) -> None:
        await self._load("load_drafter", str(new.folder), self._method)
        await self._announce(new, outcome, acceptance)

    async def _load(self, method: str, *args: str) -> None:
        # Saving is a call of its own, so that a step can run between the two copies.
        errors = await self._errors("save_drafter") or await self._errors(method, *args)
        while any(await self._engines.call_workers("is_staging_drafter")):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        errors += await self._errors("end_swap", not errors)
        if errors:
            raise DraftgateError(f"The checkpoint cannot be loaded. {errors[0]}")

    async def _errors(self, method: str, *args: object) -> list[str]:
        return [error for error in await self._engines.call_workers(method, *args) if error]

    async def _announce(self, new: Fingerprint, outcome: Outcome, acceptance: float | None) -> None:
        assert self._metrics is not None
        self.previous, self.current = self.current, new
        self._metrics.checkpoint = new.hash
        self._metrics.swaps[outcome] += 1
        self.stale_prefixes.note_swap()
        how, name = _OUTCOMES[outcome], printable(new.name)
        logger.info("The drafter's checkpoint is now %s (%s), %s.", new.hash, name, how)
        await self._engines.expect_acceptance(acceptance)

    def _find_obstacle(self) -> str | None:
        if not platform.has_drafter_weights(self._config):
            return f"the method {self._method} has no weights"
        if obstacle := platform.current().swap_obstacle(self._config):
            return obstacle
        if "swap" not in HookSettings.required(self._config).worker_patches:
            return "the workers were started without the patch for it"
        return None
