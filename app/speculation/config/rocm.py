"""Give vLLM the attention backend that the fit check chose for verifying drafts on ROCm."""

import argparse
import logging

logger = logging.getLogger(__name__)


def use_backend(args: argparse.Namespace, backend: str) -> bool:
    """False on a Radeon, for which vLLM has choices of its own."""
    from vllm.platforms.rocm import on_gfx9  # It can be imported only on ROCm.

    if not on_gfx9():
        return False
    logger.info("Attention runs on %s. --attention-backend chooses another.", backend)
    args.attention_backend = backend
    if (
        args.speculative_config is not None
    ):  # A drafter must share the layout of the target's cache.
        args.speculative_config = {"attention_backend": backend} | args.speculative_config
    return True
