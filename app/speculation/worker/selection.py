"""Choose the workers' patches for a config, and get them to every worker.

They travel in `worker_extension_cls`, which users may need as well. So the name that goes there
lists the patches and then the user's class, as in `selection.seeds+cpu_gemm@package:TheirClass`.
A worker that looks that name up, on any node, applies the patches and gets the user's class.

A `vllm.general_plugins` entry point would load in every vLLM of the environment, and
`VLLM_PLUGINS` could turn it off without a word.
"""

import importlib
import logging
from collections.abc import Iterator
from functools import cache
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON
from vllm.utils.import_utils import resolve_obj_by_qualname

from ...cpu import messages as skip_drafter
from ...cpu.patches import cpu_gemm, quick_draft
from ...patching import registry
from ...patching.compat import uses_v1_runner
from ..messages import LookupSettings
from . import graph_widths, mamba_widths

logger = logging.getLogger(__name__)


class NoExtension:
    """Stands in when the user has no extension."""


def install(config: VllmConfig, steered: bool) -> None:
    """Name the workers' patches in `config`."""
    if names := registry.checked(_wanted(config, steered)):
        logger.info("Patches for vLLM's workers: %s.", ", ".join(names))
        extension = config.parallel_config.worker_extension_cls.replace(".", ":")
        config.parallel_config.worker_extension_cls = f"{__name__}.{'+'.join(names)}@{extension}"


def _wanted(config: VllmConfig, steered: bool) -> Iterator[str]:
    """The patches for this config. The registry drops those that are for other releases."""
    v1 = uses_v1_runner(config)
    if config.speculative_config is not None:
        if v1 and current_platform.is_cpu() and not HAS_TRITON:
            yield "cpu_sampler"
        if v1:
            yield from ("options_v1", "min_tokens_v1", "thinking_v1", "seeds_v1")
        else:
            yield from ("seeds", "chosen_logprobs")
        if config.speculative_config.method == "suffix":
            yield "suffix_scopes_v1" if v1 else "suffix_scopes"
    if current_platform.is_cpu():
        if v1:
            yield "split_prefill_v1"
        if config.lora_config is not None:
            yield "cpu_lora"
    if cpu_gemm.is_needed(config):
        yield "cpu_gemm"
    if not steered:
        return
    if patch := skip_drafter.wanted_patch(config):
        yield patch
    if graph_widths.is_needed(config):
        yield "graph_widths"
    if mamba_widths.is_needed(config):
        yield "mamba_widths"
    if quick_draft.is_needed(config):
        yield "quick_draft"
    if config.speculative_config.method == "draft_model" and not v1:
        yield "draft_model_k"
    if LookupSettings.of(config) is not None and not v1:
        yield "lookup_v2"


@cache  # A worker may look the name up twice, and a patch must not wrap itself.
def _apply(name: str) -> None:
    # The API process reports the patch as on, but checked only the vLLM on its own node.
    if reason := registry.obstacle(name):
        raise RuntimeError(f"This worker cannot start, because {reason}. Use one image everywhere.")
    home = "...cpu.patches" if name.startswith(("cpu_", "quick")) or name.endswith("_v1") else ""
    importlib.import_module(f"{home}.{name}", __package__).apply()


def __getattr__(name: str) -> Any:
    names, at, extension = name.partition("@")
    if not at:
        raise AttributeError(name)
    for patch in names.split("+"):
        _apply(patch)
    return resolve_obj_by_qualname(extension.replace(":", ".")) if extension else NoExtension
