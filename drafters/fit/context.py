"""Compare the drafter's context length with the target's."""

import re
from dataclasses import dataclass

from drafters.checkpoint.checkpoint import Checkpoint
from drafters.fit.pair import Findings, Pair, is_on

# With these kinds of RoPE, vLLM can extend a head's positions to the target's length.
_STRETCHABLE = ("default", "linear", "llama3", "ntk", "proportional")
# With these, the config's positions include the factor.
_SCALED_ALREADY = ("su", "longrope", "llama3", "yarn", "deepseek_yarn")
_POSITIONS = (
    "model_max_length",
    "max_position_embeddings",
    "n_positions",
    "seq_length",
    "max_seq_len",
)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


@dataclass(frozen=True)
class Context:
    target: int | None
    drafter: int | None
    effective: int | None


def context_of(pair: Pair, is_head: bool) -> Context:
    target = length(pair.plan.engine.get("max_model_len")) or _positions(pair.target)
    if pair.built_in:
        return Context(target, None, target)
    drafter = length(pair.plan.options.get("max_model_len")) or _positions(pair.drafter)
    lowered_by = pair.plan.release.context_lowered_by
    lowers = lowered_by != "none"
    if is_head:
        lowers = lowered_by == "heads" and _rope(pair.drafter)[0] not in _STRETCHABLE
    return Context(
        target, drafter, min(target, drafter) if lowers and target and drafter else target
    )


def findings(pair: Pair, context: Context) -> Findings:
    if not context.target or not context.drafter or context.drafter >= context.target:
        return
    cause = f"The drafter's context is {context.drafter} tokens and the target's {context.target}."
    if context.effective != context.target:
        effect = f"vLLM {pair.plan.release} will refuse every request over {context.effective}."
        is_asked_for = length(pair.plan.engine.get("max_model_len"))
        if is_asked_for and "max_model_len" not in pair.plan.options:  # Else so is the cut.
            cure = f"Choose a longer drafter, or set --max-model-len {context.effective}."
            yield "error", f"{cause} {effect} {cure}"
            return
    else:
        effect = "Longer requests are served, but drafting is likely to slow them down."
    yield "warning", f"{cause} {effect} Choose a longer drafter, or set --max-model-len."


def beyond_the_target(pair: Pair) -> Findings:
    """vLLM refuses this too. Where its limit is in doubt, the highest reading counts here."""
    asked, target = length(pair.plan.engine.get("max_model_len")), pair.target
    by_layer = any(isinstance(one, dict) for one in target.section("rope_parameters").values())
    if by_layer or is_on(pair.plan.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN")):
        return
    (kind, factor), limit = _rope(target), max(target.number(key) or 0 for key in _POSITIONS)
    limit = limit if kind in _SCALED_ALREADY else int(limit * factor)
    if asked and 0 < limit < asked:
        cause = f"--max-model-len is {asked:,}, but {target} has only {limit:,} positions."
        yield "error", f"{cause} Give {limit} or less, or extend its RoPE with --hf-overrides."


def length(value: object) -> int | None:
    """Read a number such as 32k, as vLLM reads `--max-model-len`. Return None for `auto`."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM]?)", str(value).strip())
    return int(float(match[1]) * _UNITS[match[2]]) if match else None


def _rope(checkpoint: Checkpoint) -> tuple[str, float]:
    rope = checkpoint.section("rope_parameters", "rope_scaling")
    kind, factor = str(rope.get("rope_type") or rope.get("type") or "default"), rope.get("factor")
    return kind, factor if isinstance(factor, int | float) and 0 < factor < 2**20 else 1


def _positions(checkpoint: Checkpoint) -> int | None:
    if not (positions := checkpoint.number(*_POSITIONS)):
        return None
    kind, factor = _rope(checkpoint)
    if kind == "longrope":
        return checkpoint.number("original_max_position_embeddings") or positions
    scales = kind in ("linear", "dynamic", "ntk") and "gemma3" not in checkpoint.kind
    return int(positions * factor) if scales else positions
