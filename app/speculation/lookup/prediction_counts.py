"""What a `prediction` and the lookup gave a request, sent from the scheduler to the front end.

vLLM's output has no field for it. It travels as a msgspec array, so a subclass can add a field at
the end, and the front end's decoder is told of that subclass.
"""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import astuple
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.engine.core_client import MPClient
from vllm.v1.serial_utils import MsgpackDecoder


class PredictionCounts(NamedTuple):
    accepted: int
    rejected: int


class CountedOutput(EngineCoreOutput):
    # For this step.
    prediction: PredictionCounts | None = None
    # The lookup's accepted tokens in the whole sequence. Only its last output has them.
    looked_up: int = 0


class _CountedOutputs(EngineCoreOutputs):
    outputs: list[CountedOutput] = []  # type: ignore[assignment]  # noqa: RUF012


def attach_counts(outputs: EngineCoreOutputs, graded: Mapping[str, tuple[int, int]]) -> None:
    """`graded` has, by request, the prediction's tokens that were verified and accepted."""
    for index, output in enumerate(outputs.outputs):
        if output.request_id in graded:
            verified, accepted = graded[output.request_id]
            accepted = min(accepted, len(output.new_token_ids))  # A stop token ends the answer.
            counted = outputs.outputs[index] = CountedOutput(*astuple(output))
            counted.prediction = PredictionCounts(accepted, verified - accepted)


def attach_looked_up(outputs: EngineCoreOutputs, of_ended: Mapping[str, int]) -> None:
    for index, output in enumerate(outputs.outputs):
        if output.request_id in of_ended and output.spec_decode_metrics is not None:
            counted = outputs.outputs[index] = CountedOutput(*astuple(output))
            counted.looked_up = of_ended[output.request_id]


def receive_counts(client: MPClient) -> None:
    if client.resources.output_queue_task is not None:
        raise RuntimeError("vLLM's engine client began to read before it had our decoder.")
    client.decoder = MsgpackDecoder(_CountedOutputs)


def counts_of(output: EngineCoreOutput) -> PredictionCounts | None:
    return output.prediction if isinstance(output, CountedOutput) else None


def looked_up_of(output: EngineCoreOutput) -> int:
    return output.looked_up if isinstance(output, CountedOutput) else 0
