"""Hand the drafter to vLLM, and read back what vLLM made of it."""

import dataclasses
import logging
from typing import Any, get_args

import vllm
from vllm.config import ModelConfig, VllmConfig
from vllm.config.speculative import SpeculativeConfig, SpeculativeMethod

import drafters
from drafters.checkpoint.checkpoint import HfConfig

from ...config import Deployment
from ...config.refused import refuse_unknown_drafter
from ...errors import UsageError

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunningDrafter:
    method: str = "none"
    model: str | None = None
    tokens: int = 0
    # Max K, or None if K is not steered.
    max_k: int | None = None
    auto: bool = False
    lookup: str = "off"
    # The max width, or None if the lookup is off.
    max_width: int | None = None

    def __str__(self) -> str:
        if not self.tokens:
            return self.method
        tokens = f"auto (0 to {self.max_k})" if self.auto else self.tokens
        model = f" ({self.model})" if self.model else ""
        lookup = f", lookup={self.lookup} (up to {self.max_width})" if self.max_width else ""
        return f"{self.method}{model}, K={tokens}{lookup}"


def speculative_config(deployment: Deployment) -> dict[str, Any] | None:
    """The deployment's drafter, checked against what the installed vLLM knows."""
    keys = [field.name for field in dataclasses.fields(SpeculativeConfig)]
    refuse_unknown_drafter(deployment, keys, get_args(SpeculativeMethod), vllm.__version__)
    method = drafters.find(deployment.drafter.method or "none")
    if not drafters.is_known(method):
        logger.warning(
            "Draftgate does not know the method %r, and passes it to vLLM.", method.vllm_name
        )
    start = deployment.lengths.start if deployment.lengths else None
    if start and (max_k := deployment.drafter.max_speculative_tokens):
        start = min(start, max_k)
    return deployment.drafter.speculative_config(start)


def running_drafter(deployment: Deployment, config: VllmConfig) -> RunningDrafter:
    """Describe what the engine will run, and refuse it if vLLM has overridden the method."""
    resolved = config.speculative_config
    if resolved is None:
        return RunningDrafter()
    method = drafters.identify(resolved.method, drafter_config(config))
    given = deployment.drafter.method
    if given is not None and drafters.find(given).vllm_name != method.vllm_name:
        raise UsageError(
            f"{deployment.origin('drafter', 'method')}: the method is {given}, but vLLM takes "
            f"{resolved.model} for {method.name}, going by its path or its config. "
            f"Set the method to {method.name}, or move the checkpoint to a path without that word."
        )
    model = None if method.checkpoint == "never" else deployment.drafter.model
    model = model or deployment.drafter.options.get("subfolder")
    return RunningDrafter(method.name, model, resolved.num_speculative_tokens)


def drafter_config(config: VllmConfig) -> HfConfig:
    """The drafter's config as vLLM has loaded it, or the target's if it has no checkpoint."""
    model = getattr(config.speculative_config, "draft_model_config", None) or config.model_config
    return config_of(model)


def config_of(model: ModelConfig) -> HfConfig:
    # `to_dict` gives the `model_type` of the config's class, and not the one that vLLM has set.
    return HfConfig(model.hf_config.to_dict() | {"model_type": model.hf_config.model_type})
