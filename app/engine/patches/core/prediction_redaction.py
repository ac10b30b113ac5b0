"""As the engine core dies, it logs a step's sampling parameters, which hold the predictions."""

import copy
from typing import Any

from vllm import SamplingParams

from ...messages import wire


def withhold_predictions() -> None:
    show = SamplingParams.__repr__

    def without_prediction(params: Any) -> str:
        if wire.PREDICTION in wire.extra_args(params):
            params = copy.copy(params)
            params.extra_args = params.extra_args | {wire.PREDICTION: "<withheld>"}
        return str(show(params))

    SamplingParams.__repr__ = without_prediction
