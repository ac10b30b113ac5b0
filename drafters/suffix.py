"""Suffix decoding."""

from importlib.util import find_spec

from drafters.base import Method
from drafters.fit.pair import Findings, Plan

ARCTIC = (
    "Run `make suffix` in a Draftgate checkout (with SUFFIX_PYTHON=python3 beside your own vLLM), "
    "or upgrade vLLM."
)


class Suffix(Method):
    def requirements(self, plan: Plan) -> Findings:
        if plan.release.suffix_needs_arctic and find_spec("arctic_inference") is None:
            cause = f"On vLLM {plan.release}, suffix needs arctic-inference, which is missing."
            yield "warning", f"{cause} {ARCTIC}"


METHOD = Suffix(
    name="suffix",
    vllm_name="suffix",
    summary="Drafts the most frequent continuation seen in the prompt and in earlier answers.",
    checkpoint="never",
    # vLLM chooses: the tree's depth on V1, which trims each draft, and 8 on V2, which pads each.
    default_tokens=None,
)
