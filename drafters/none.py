"""No drafter: the baseline that every other method is measured against."""

from collections.abc import Mapping
from typing import Any

from drafters.base import Method, fold


class NoDrafter(Method):
    def answers_to(self, spelling: str) -> bool:
        return fold(spelling) in ("none", "off", "no", "false")

    def speculative_config(
        self, model: str | None, tokens: int | None, options: Mapping[str, Any]
    ) -> None:
        # The other settings may stay, so that one word turns speculation off and on again.
        return None


METHOD = NoDrafter(
    name="none",
    vllm_name="none",
    summary="No speculation.",
    checkpoint="never",
    default_tokens=None,
)
