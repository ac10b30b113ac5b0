"""How a step is timed on a CPU and with the V1 runner."""

from ...speculation.policy import Steering


class CpuSteering(Steering):
    def timed_k(self, verified_k: int, drafted_k: int) -> int:
        """Here a step's output arrives only once that step's drafts have been made."""
        return drafted_k
