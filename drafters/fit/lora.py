"""With LoRA, vLLM starts only if one step has room for a whole draft of every request."""

from typing import NamedTuple

from drafters.fit import context
from drafters.fit.adaptive_verification import is_on
from drafters.fit.pair import Plan


class StepBudget(NamedTuple):
    max_num_batched_tokens: int
    max_num_seqs: int

    @property
    def max_width(self) -> int:
        return max(1, self.max_num_batched_tokens // self.max_num_seqs - 1)

    def __str__(self) -> str:
        """Why a draft may be no wider, as a clause."""
        return (
            f"with LoRA, a draft of each of {self.max_num_seqs} requests (--max-num-seqs) must fit "
            f"in {self.max_num_batched_tokens} tokens (--max-num-batched-tokens)"
        )


# vLLM's defaults on an MI300X, on a CPU and on an H100. Smaller GPUs have the H100's ratio.
_DEFAULTS = {"rocm": StepBudget(16384, 1024), "cpu": StepBudget(2048, 128)}
_H100 = StepBudget(8192, 1024)


def budget_of(plan: Plan) -> StepBudget | None:
    """None without LoRA."""
    if not is_on(plan.engine.get("enable_lora")):
        return None
    default = _DEFAULTS.get(str(plan.platform), _H100)
    tokens = context.length(plan.engine.get("max_num_batched_tokens")) or default[0]
    seqs = context.length(plan.engine.get("max_num_seqs")) or min(default[1], tokens)
    return StepBudget(tokens, seqs)
