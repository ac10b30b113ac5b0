"""Where the V1 runner calls its drafter, for the timing of a step at K=0."""

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.worker_base import WorkerBase


class V1TimingWorker(WorkerBase):  # type: ignore[misc]
    """It goes in front of `speculation.worker.drafter_time.TimingWorker`."""

    def _drafting_method(self) -> tuple[object, str]:
        return self.model_runner, "propose_draft_token_ids"

    def _is_at_k_0(self, step: SchedulerOutput) -> bool:
        """suffix is always asked for its whole draft, so each step costs it the same."""
        is_suffix = self.vllm_config.speculative_config.method == "suffix"
        return bool(is_suffix or not step.num_spec_tokens_to_schedule)
