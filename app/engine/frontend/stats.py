"""Carry vLLM's step statistics to `metrics`."""

from typing import Any

from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import IterationStats, SchedulerStats

from ...metrics import Counts, SpeculationMetrics
from ...patching.compat import RELEASE
from ...speculation.settings import SteeringSettings


class StepLogger(StatLoggerBase):  # type: ignore[misc]
    """vLLM makes one for each engine core. They share the metrics, so counts are summed."""

    def __init__(self, metrics: SpeculationMetrics, config: VllmConfig, engine_index: int) -> None:
        self._metrics = metrics
        self._tokens_by_batch_size = _tokens_by_batch_size(config)

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: IterationStats | None,
        *_: Any,
        **__: Any,
    ) -> None:
        try:
            self._metrics.record(step_counts(scheduler_stats, iteration_stats))
            table = self._tokens_by_batch_size
            if table and scheduler_stats and scheduler_stats.num_running_reqs:
                self._metrics.tokens = table[min(scheduler_stats.num_running_reqs, len(table) - 1)]
        except Exception:  # vLLM would take an exception here for the death of the engine.
            self._metrics.record_error("A step could not be counted.")

    def log_engine_initialized(self) -> None:
        """vLLM requires the method; there is nothing to say."""


def step_counts(
    scheduler_stats: SchedulerStats | None, iteration_stats: IterationStats | None
) -> Counts:
    counts = Counts()
    if iteration_stats is not None:
        # vLLM notes one latency for each request that a step served, draft or no draft.
        counts.decode_steps = len(iteration_stats.inter_token_latencies_iter)
        first_tokens = len(iteration_stats.time_to_first_tokens_iter)
        # A request that fails in prefill has a first-token time and no token.
        counts.decode_tokens = max(0, iteration_stats.num_generation_tokens - first_tokens)
    if scheduler_stats is not None and (stats := scheduler_stats.spec_decoding_stats) is not None:
        counts.drafts = stats.num_drafts
        counts.verified_tokens, counts.verified_by_position = _verified(stats)
        counts.accepted_tokens = stats.num_accepted_tokens
        counts.accepted_by_position = stats.num_accepted_tokens_per_pos
    return counts


def _verified(stats: Any) -> tuple[int, list[int]]:
    """The draft tokens that were verified, in all and by position."""
    if RELEASE.counts_verified_tokens and hasattr(stats, "num_verified_tokens_per_pos"):
        return stats.num_verified_tokens, stats.num_verified_tokens_per_pos
    return stats.num_draft_tokens, stats.num_draft_tokens_per_pos


def _tokens_by_batch_size(config: VllmConfig) -> list[int]:
    speculative = config.speculative_config
    if speculative is None or not speculative.num_speculative_tokens_per_batch_size:
        return []
    if SteeringSettings.of(config) is not None:
        return []  # A steered engine's table only lists the widths to capture.
    # Not at the top, so that only a deployment with a table of its own needs this function.
    from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

    return list(
        build_dynamic_sd_schedule_lookup(
            speculative.num_speculative_tokens_per_batch_size,
            config.scheduler_config.max_num_seqs,
            speculative.num_speculative_tokens,
        )
    )
