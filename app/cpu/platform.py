"""What changes on a CPU, and with the V1 runner of vLLM 0.32 and 0.33 on any device."""

import argparse
from collections.abc import Collection, Iterator, Mapping, Sequence

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON

from ..patching.compat import uses_v1_runner
from ..patching.patch import usable
from ..speculation.config.vllm_config import SteeredConfig
from ..speculation.platform import Platform
from ..speculation.settings import SampledDraftSettings, SteeringSettings
from .draft_model import quick, skipping
from .environment import cpu_environment
from .patches import PATCHES, gemm
from .settings import CpuChoices, choose_cache_size, choose_for_cpu


class V1SteeredConfig(SteeredConfig):
    def declare_widths(self, widths: Sequence[int]) -> None:
        super().declare_widths(widths)
        self._maybe_override_dynamic_sd_cudagraph_mode()  # It has no full graphs if K moves.


class CpuOrV1Platform(Platform):
    patches = {**Platform.patches, **PATCHES}  # noqa: RUF012
    _choices = CpuChoices()

    def choose_options(self, args: argparse.Namespace, explicit: Collection[str]) -> dict[str, str]:
        self._choices = choose_for_cpu(args, explicit)
        args.enforce_eager = args.enforce_eager or self._choices.enforce_eager
        return dict(self._choices.environment)

    def variables_for_stock_vllm(self, environ: Mapping[str, str]) -> dict[str, str]:
        return cpu_environment(environ) if current_platform.is_cpu() else {}

    def steered_config_class(self, config: VllmConfig) -> type[SteeredConfig]:
        return V1SteeredConfig if uses_v1_runner(config) else SteeredConfig

    def install(self, config: VllmConfig) -> None:
        if self._choices.sizes_cache:
            choose_cache_size(config)
        super().install(config)

    def can_sample_drafts(self, config: VllmConfig) -> bool:
        """On a GPU, the V1 runner would make the host wait for each seeded token."""
        if not uses_v1_runner(config):
            return super().can_sample_drafts(config)
        return bool(current_platform.is_cpu() and usable([PATCHES["sampled_drafts_v1"]]))

    def has_default_vocabulary(self) -> bool:
        """On a CPU the kept rows are not packed, so in a batch they can be the slower."""
        return not current_platform.is_cpu()

    def swap_obstacle(self, config: VllmConfig) -> str | None:
        if current_platform.is_cpu() and not config.model_config.enforce_eager:
            return "on a CPU a compiled drafter keeps its packed weights (use --enforce-eager)"
        return None

    def _for_this_runner(self, config: VllmConfig, name: str) -> list[str]:
        if not uses_v1_runner(config):
            return [name]
        return [f"{name}_v1", name] * (
            len(usable([PATCHES[f"{name}_v1"], self.patches[name]])) == 2
        )

    def _swap_patches(self, config: VllmConfig) -> Iterator[str]:
        for name in super()._swap_patches(config):
            if name == "swap" and current_platform.is_cpu():
                yield "cpu_swap"
            if name == "capture" and uses_v1_runner(config):
                yield "capture_v1"
            yield name

    def _scheduler_cls(self, config: VllmConfig) -> str:
        synchronous_cpu = current_platform.is_cpu() and not config.scheduler_config.async_scheduling
        if SteeringSettings.of(config) and (synchronous_cpu or uses_v1_runner(config)):
            return "cpu.scheduler.CpuScheduler"
        return super()._scheduler_cls(config)

    def _worker_patches(self, config: VllmConfig) -> Iterator[str]:
        if not uses_v1_runner(config):
            yield from super()._worker_patches(config)
        elif config.speculative_config is not None:
            yield from _v1_drafting_patches(config)
        if current_platform.is_cpu():
            if uses_v1_runner(config):
                yield "split_prefill_v1"
            if config.lora_config is not None:
                yield "cpu_lora"
            if gemm.is_needed(config):
                yield "cpu_gemm"
        if quick.is_needed(config):
            yield "quick_draft"


def _v1_drafting_patches(config: VllmConfig) -> Iterator[str]:
    if current_platform.is_cpu() and not HAS_TRITON:
        yield "cpu_sampler"
    yield from ("options_v1", "min_tokens_v1", "thinking_v1", "seeds_v1")
    if SampledDraftSettings.of(config) is not None:
        yield "sampled_drafts_v1"
    if config.speculative_config.method == "suffix":
        yield "suffix_scopes_v1"
    if skipping.can_skip(config):
        yield "skip_drafter_v1"
