"""What an engine needs on its device and model runner, and how that gets into vLLM's hooks.

`Platform` is a GPU with the V2 runner, which is what users run. All that differs on a CPU or with
the V1 runner is in `cpu`, and `current` has the only import of that package.
"""

import argparse
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import ClassVar

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from .. import PACKAGE
from ..patching.compat import RELEASE
from ..patching.patch import Patch, usable
from .config.graphs import has_decode_graphs
from .config.vllm_config import SteeredConfig
from .patches import PATCHES
from .settings import (
    HookSettings,
    LookupSettings,
    SampledDraftSettings,
    SteeringSettings,
    SwapSettings,
    VocabularySettings,
)

logger = logging.getLogger(__name__)

_SKIPPING = {"skip_drafter_gemma4", "skip_drafter_v1"}


class Platform:
    patches: ClassVar[Mapping[str, Patch]] = PATCHES

    def choose_options(self, args: argparse.Namespace, explicit: Collection[str]) -> dict[str, str]:
        """Change the options that are not `explicit`. Returns variables for the engine."""
        return {}

    def variables_for_stock_vllm(self, environ: Mapping[str, str]) -> dict[str, str]:
        """What `vllm serve` must be given to have the environment that a gateway chooses."""
        return {}

    def steered_config_class(self, config: VllmConfig) -> type[SteeredConfig]:
        return SteeredConfig

    def install(self, config: VllmConfig) -> None:
        """Name our scheduler and our worker in the finished config, where it needs them."""
        scheduler, parallel = config.scheduler_config, config.parallel_config
        wanted = [*self._worker_patches(config), *self._swap_patches(config)]
        if VocabularySettings.of(config) is not None:
            wanted += self._for_this_runner(config, "draft_vocabulary")
        patches = usable(self.patches[name] for name in wanted)
        if SteeringSettings.of(config) and not any(one.name in _SKIPPING for one in patches):
            patches += usable(
                self.patches[n] for n in self._for_this_runner(config, "drafter_time")
            )
        names = [patch.name for patch in patches]
        for_scheduler = usable([PATCHES["renew_prefixes"]]) if "swap" in names else []
        mixins = [f"{PACKAGE}.{patch.code}" for patch in for_scheduler]
        HookSettings(parallel.worker_cls, scheduler.scheduler_cls, names, mixins).store(config)
        if names:
            logger.info("Changes to vLLM's workers: %s.", ", ".join(names))
            parallel.worker_cls = f"{PACKAGE}.speculation.worker.worker.Worker"
        if config.speculative_config is not None:
            usable([PATCHES["aborted_drafts"], PATCHES["prediction_counts"]])
            scheduler.scheduler_cls = f"{PACKAGE}.{self._scheduler_cls(config)}"

    def skips_drafter(self, config: VllmConfig) -> bool:
        """Whether the drafter does not run at all at K=0. Call this after `install`."""
        return not _SKIPPING.isdisjoint(HookSettings.required(config).worker_patches)

    def can_sample_drafts(self, config: VllmConfig) -> bool:
        return bool(usable([PATCHES["sampled_drafts"]]))

    def has_default_vocabulary(self) -> bool:
        """Whether a drafter with a large head gets a draft vocabulary without being asked."""
        return True

    def swap_obstacle(self, config: VllmConfig) -> str | None:
        """Why this platform cannot swap the drafter, as a clause that follows "because"."""
        return None

    def _scheduler_cls(self, config: VllmConfig) -> str:
        if SteeringSettings.of(config) is None:
            return "speculation.aborted_drafts.ReportingScheduler"
        if config.scheduler_config.async_scheduling:
            return "speculation.scheduler.SteeredAsyncScheduler"
        return "speculation.scheduler.SteeredScheduler"

    def _worker_patches(self, config: VllmConfig) -> Iterator[str]:
        """Some are only for older releases, and `usable` drops those. The first is outermost."""
        if (speculative := config.speculative_config) is None:
            return
        yield from ("chosen_logprobs", "seeds")
        if LookupSettings.of(config) is not None:
            yield "lookup"
        if SampledDraftSettings.of(config) is not None:
            yield "sampled_drafts"
        if speculative.method == "suffix":
            yield "suffix_scopes"
        if SteeringSettings.of(config) is None:
            return
        if has_cacheless_drafter(config):
            yield "skip_drafter_gemma4"
        if speculative.method == "draft_model":
            yield "draft_model_k"
        if has_decode_graphs(config):
            num_widths = len(speculative.num_speculative_tokens_per_batch_size or ())
            if num_widths > config.scheduler_config.max_num_seqs:
                yield "graph_widths"
            if config.model_config.is_hybrid or config.model_config.is_attention_free:
                yield "mamba_widths"

    def _for_this_runner(self, config: VllmConfig, name: str) -> list[str]:
        """The patch, after any that adapts it to another runner."""
        return [name]

    def _swap_patches(self, config: VllmConfig) -> Iterator[str]:
        if (settings := SwapSettings.of(config)) is not None:
            yield "swap"
            if settings.trainer_bytes is not None:
                yield "capture"


def current() -> Platform:
    if current_platform.is_cpu() or RELEASE.has_v1_runner:
        from ..cpu.platform import CpuOrV1Platform

        return CpuOrV1Platform()
    return Platform()


def has_drafter_weights(config: VllmConfig) -> bool:
    """n-gram and suffix have the target's config in the place of a drafter's."""
    drafter = getattr(config.speculative_config, "draft_model_config", None)
    return drafter is not None and drafter is not config.model_config


def has_cacheless_drafter(config: VllmConfig) -> bool:
    """Gemma 4's assistant reads the target's KV cache, so skipping it leaves no cache stale."""
    drafter = getattr(config.speculative_config, "draft_model_config", None)
    return getattr(getattr(drafter, "hf_config", None), "model_type", None) == "gemma4_mtp"
