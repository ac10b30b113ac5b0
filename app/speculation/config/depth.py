"""With the lookup, vLLM's K is the widest draft, and the drafter's own is lower: its depth."""

import copy
from typing import Any

from ..messages import LookupSettings


def at_depth(config: Any) -> Any:
    """A shallow copy of vLLM's config, for code that sizes something for the drafter by K.

    vLLM cuts the rows of the batch-size table to this K as it reads them.
    """
    if (settings := LookupSettings.of(config)) is None:
        return config
    narrow = copy.copy(config)
    narrow.speculative_config = copy.copy(config.speculative_config)
    narrow.speculative_config.num_speculative_tokens = settings.depth
    return narrow
