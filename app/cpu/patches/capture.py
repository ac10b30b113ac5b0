"""Where the V1 runner keeps the layout of a step, for the capture of `--learn`."""

from typing import Any

from vllm.v1.worker.worker_base import WorkerBase


class V1CapturingWorker(WorkerBase):  # type: ignore[misc]
    """It goes in front of `learning.capture.CapturingWorker`."""

    def _step_layout(self) -> tuple[Any, ...]:
        runner = self.model_runner
        batch, starts = runner.input_batch, runner.query_start_loc.np
        computed = batch.num_computed_tokens_cpu
        return batch.req_ids, starts, computed, runner.input_ids.gpu, runner.positions
