"""The lookup's own rules: where it is unsafe, and how wide its drafts may be."""

from typing import NamedTuple

from drafters.fit.facts import Setup

# The default max width.
CPU_WIDTH, GPU_WIDTH = 31, 15


class Limit(NamedTuple):
    value: int
    # Set if the value is not the one that was asked for, or the usual one.
    why: str | None = None


def mode(explicit: str | None, fixed_k: int | None) -> str:
    return explicit or ("request" if fixed_k is None else "off")


def obstacle(setup: Setup) -> str | None:
    """Why replacing the drafter's tokens would give wrong results."""
    options = setup.engine.options
    if setup.engine.watermarked:
        return "a watermark needs the drafter's own sampled tokens"
    if options.get("draft_sample_method") == "probabilistic":
        return "with probabilistic drafts, a replaced draft would change sampled output"
    if (sampler := options.get("rejection_sample_method")) not in (None, "standard", "block"):
        return f"rejection_sample_method {sampler} may accept a wrong draft"
    if setup.models.has_several_mtp_layers:
        return "MTP with several layers keeps state that only fits its own drafts"
    return None


def max_width(setup: Setup, max_k: int) -> Limit:
    engine, explicit = setup.engine, setup.settings.max_width
    width = Limit(explicit or (CPU_WIDTH if engine.cpu else GPU_WIDTH))
    if width.value <= max_k:
        raised = explicit and explicit < max_k
        return Limit(max_k, "the drafter itself may draft that many" if raised else None)
    if engine.token_budget is not None:
        # vLLM reserves room for the max width, and stops drafting that far from the context's end.
        room = engine.token_budget // (2 if explicit else 4)
        if room < width.value:
            why = "max_model_len or max_num_batched_tokens leaves no room for more"
            width = Limit(max(room, max_k), why)
    if engine.lora and engine.lora.max_width < width.value:
        width = Limit(max(engine.lora.max_width, max_k), engine.lora.why)
    if width.value > max_k and (why_not := _why_not_above_max_k(setup, width.value)):
        return Limit(max_k, why_not)
    return width


def _why_not_above_max_k(setup: Setup, width: int) -> str | None:
    models = setup.models
    if setup.engine.v1_runner and setup.method.drafts_a_block:
        return "on vLLM's V1 runner, this drafter lays its inputs out for one K"
    if models.drafter_sized_by_k:
        return "vLLM builds this drafter's model for one K"
    if width > models.multiple_of and width % models.multiple_of:
        return f"vLLM takes only multiples of {models.multiple_of} with this drafter"
    if setup.settings.max_width:  # The remaining cases only cost memory or speed.
        return None
    hint = "(--max-lookup-tokens overrides this)"
    if models.recurrent:
        return f"this model keeps a state for each draft token of each request {hint}"
    if models.kernels_follow_k:
        return f"this model's attention kernels are made for short drafts {hint}"
    return None
