"""Hand the drafter to vLLM, and read back what vLLM made of it."""

import dataclasses
import logging
from typing import Any, get_args

import vllm
from vllm.config import VllmConfig
from vllm.config.speculative import SpeculativeConfig, SpeculativeMethod

import drafters

from ...config import Deployment
from ...errors import UsageError
from ...utils.text import suggest

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunningDrafter:
    method: str = "none"
    model: str | None = None
    tokens: int = 0
    # Set where K may move.
    ceiling: int | None = None
    auto: bool = False
    lookup: str = "off"
    # Set where the lookup runs.
    widest: int | None = None

    def __str__(self) -> str:
        if not self.tokens:
            return self.method
        tokens = f"auto (0 to {self.ceiling})" if self.auto else self.tokens
        model = f" ({self.model})" if self.model else ""
        lookup = f", lookup={self.lookup} (up to {self.widest})" if self.widest else ""
        return f"{self.method}{model}, K={tokens}{lookup}"


def speculative_config(deployment: Deployment) -> dict[str, Any] | None:
    """The deployment's drafter, checked against what the installed vLLM knows."""
    keys = [field.name for field in dataclasses.fields(SpeculativeConfig)]
    for key in deployment.drafter.options:
        if key not in keys:
            raise UsageError(
                f"{deployment.origin('drafter', key)}: unknown drafter key {key!r}. "
                + suggest(key, keys, f"vLLM {vllm.__version__} has none like it, so remove it.")
            )
    lengths = deployment.lengths
    config = deployment.drafter.speculative_config(lengths.start if lengths else None)
    if config is None or deployment.drafter.method is None:
        return config

    method = drafters.find(deployment.drafter.method)
    if method.vllm_name not in get_args(SpeculativeMethod):
        names = [known.name for known in drafters.methods()]
        raise UsageError(
            f"{deployment.origin('drafter', 'method')}: vLLM {vllm.__version__} has no drafting "
            f"method {deployment.drafter.method!r}. "
            + suggest(method.name, names, f"Upgrade vLLM, or choose one of {', '.join(names)}.")
        )
    if not drafters.is_known(method):
        logger.warning("Draftgate does not know the method %r, and passes it to vLLM.", method.name)
    return config


def running_drafter(deployment: Deployment, config: VllmConfig) -> RunningDrafter:
    """What the engine will run. vLLM overrides a stated method without a word, so check."""
    resolved = config.speculative_config
    if resolved is None:
        return RunningDrafter()
    hf_config = getattr(resolved.draft_model_config, "hf_config", None)
    method = drafters.identify(resolved.method, getattr(hf_config, "model_type", None))
    stated = deployment.drafter.method
    if stated is not None and drafters.find(stated).vllm_name != method.vllm_name:
        raise UsageError(
            f"{deployment.origin('drafter', 'method')}: the method is {stated}, but vLLM takes "
            f"{resolved.model} for {method.name}, going by its path or its config. "
            f"Set the method to {method.name}, or move the checkpoint to a path without that word."
        )
    model = None if method.checkpoint == "never" else deployment.drafter.model
    return RunningDrafter(method.name, model, resolved.num_speculative_tokens)
