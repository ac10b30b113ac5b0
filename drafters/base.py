"""The interface that every drafting method implements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from drafters.checkpoint.checkpoint import HfConfig
from drafters.fit import heads
from drafters.fit.pair import Findings, Lengths, Pair, Plan, Rule


class DrafterError(ValueError):
    """The settings do not suit the method. `key` names the one at fault."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def fold(spelling: str) -> str:
    """Normalize a name, so that letter case and the choice of `-` or `_` do not matter."""
    return spelling.strip().lower().replace("_", "-")


@dataclass(frozen=True)
class Method:
    name: str
    vllm_name: str
    summary: str
    # Whether the method reads a checkpoint other than the target's.
    checkpoint: Literal["required", "optional", "never"]
    # The K at which `auto` starts, or stays if K must be fixed. None leaves it to vLLM.
    default_tokens: int | None
    # The default max K. A block drafter takes it from its checkpoint instead.
    default_ceiling: int = 6
    # A head reads the target's hidden states, and so fits one target only.
    is_head: bool = False
    has_cache: bool = True
    drafts_a_block: bool = False
    needs_v2_runner: bool = False
    # The trouble that users report with it on ROCm's default attention backend, and the cure.
    on_rocm_attn: str | None = None

    def recognises(self, drafter: HfConfig) -> bool:
        """True only if the checkpoint is certainly for this method, and for no other."""
        return False

    def rules(self, pair: Pair) -> Sequence[Rule]:
        return heads.RULES if self.is_head and not pair.built_in else ()

    def takes_target_backend(self, drafter: HfConfig) -> bool:
        """Whether vLLM gives the drafter the target's attention backend if it names none."""
        return False

    def lengths(self, drafter: HfConfig) -> Lengths:
        """The values of K that suit this drafter, and the one to start with."""
        return Lengths(self.default_tokens)

    def allowed_tokens(self, drafter: HfConfig) -> range | None:
        """The only values of K that vLLM can build this drafter for, if it is bound to some."""
        return None

    def max_k(self, lengths: Lengths | None) -> int | None:
        """The default max K for a checkpoint with these `lengths`."""
        if self.drafts_a_block:
            return lengths.trained if lengths else None
        step = lengths.multiple_of if lengths else 1
        return max(step, self.default_ceiling // step * step)

    def requirements(self, plan: Plan) -> Findings:
        """Report any package that the method needs beside vLLM, if it is missing."""
        yield from ()

    def answers_to(self, spelling: str) -> bool:
        return fold(spelling) == self.name

    def speculative_config(
        self, model: str | None, tokens: int | None, options: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """The value for vLLM's `--speculative-config`, or None for no drafter."""
        if self.checkpoint == "required" and model is None and not options.get("subfolder"):
            raise DrafterError(
                "method",
                f"The method {self.name} needs a drafter checkpoint. "
                "Name one with --spec-model, or with `model` or `subfolder` under `drafter`.",
            )
        # vLLM lets such a method's own name stand in for the model.
        if self.checkpoint == "never" and model is not None and not self.answers_to(model):
            raise DrafterError(
                "model",
                f"The method {self.name} uses no checkpoint, but {model!r} was given. "
                "Remove the drafter's model, or choose another method.",
            )
        config = {**options, "method": self.vllm_name}
        if model is not None:
            config["model"] = model
        if tokens := tokens or self.default_tokens:
            config["num_speculative_tokens"] = tokens
        return config
