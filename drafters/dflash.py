"""DFlash: block diffusion, trained for one target."""

from drafters.base import Method

METHOD = Method(
    name="dflash",
    vllm_name="dflash",
    summary="A small model drafts a whole block in one pass.",
    checkpoint="required",
    default_tokens=7,  # Fits a block of 8 as well as the usual 16.
)
