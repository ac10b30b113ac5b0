"""Give vLLM the attention backend that the fit check chose for verifying drafts on ROCm."""

import argparse
import logging

logger = logging.getLogger(__name__)


def use_backend(args: argparse.Namespace, backend: str) -> bool:
    """Return False, and change nothing, on a Radeon: vLLM has better defaults for those."""
    from vllm.platforms.rocm import on_gfx9  # It can be imported only on ROCm.

    if not on_gfx9():
        return False
    logger.info("Attention runs on %s. --attention-backend chooses another.", backend)
    args.attention_backend = backend
    # The drafter gets the same backend, because it must share the layout of the target's cache.
    if args.speculative_config is not None:
        args.speculative_config = {"attention_backend": backend} | args.speculative_config
    return True
