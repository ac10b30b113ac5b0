"""Repairs to vLLM, applied inside its worker processes and only where the fault exists.

vLLM's one hook there is `worker_extension_cls`, which users may need as well. So the name that
we put in that option spells out the repairs and then the user's class, as in
`selection.seeds+cpu_gemm@their_package:TheirClass`. A worker that looks it up, on any
node, applies the repairs and gets the user's class.
"""

import importlib
import logging
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON
from vllm.utils.import_utils import resolve_obj_by_qualname

from ..compat import RELEASE, has_cpu_sampler_faults, uses_v1_runner
from ..messages import skip_drafter
from ..messages.wire import LookupSettings
from .worker import cpu_gemm, graph_widths, quick_draft

logger = logging.getLogger(__name__)


class NoExtension:
    """Stands in when the user has no extension."""


def needed(config: VllmConfig, steered: bool = False) -> list[str]:
    names, v1 = [], uses_v1_runner(config)
    if config.speculative_config is not None:
        if has_cpu_sampler_faults(RELEASE, cpu=current_platform.is_cpu(), triton=HAS_TRITON, v1=v1):
            names.append("cpu_sampler")
        names += ["options_v1", "thinking_v1", "seeds_v1"] if v1 else ["seeds"]
        if RELEASE.drops_chosen_logprobs and not v1:
            names.append("chosen_logprobs")
    if cpu_gemm.is_needed(config):
        names.append("cpu_gemm")
    if steered:
        if skip_drafter.skips_drafter(config):
            names.append("skip_drafter_v1" if v1 else "skip_drafter_gemma4")
        if graph_widths.is_needed(config):
            names.append("graph_widths")
        if quick_draft.is_needed(config):
            names.append("quick_draft")
        if (
            config.speculative_config.method == "draft_model"
            and RELEASE.draft_model_ignores_k
            and not v1
        ):
            names.append("draft_model_k")
        if LookupSettings.of(config) is not None and not v1:
            names.append("lookup_v2")
    return names


def install(config: VllmConfig, steered: bool = False) -> None:
    if names := needed(config, steered):
        logger.info("Repairing vLLM: %s.", ", ".join(names))
        theirs = config.parallel_config.worker_extension_cls.replace(".", ":")
        config.parallel_config.worker_extension_cls = f"{__name__}.{'+'.join(names)}@{theirs}"


def __getattr__(name: str) -> Any:
    names, at, theirs = name.partition("@")
    if not at:
        raise AttributeError(name)
    for repair in names.split("+"):
        importlib.import_module(f"{__package__}.worker.{repair}").apply()
    return resolve_obj_by_qualname(theirs.replace(":", ".")) if theirs else NoExtension
