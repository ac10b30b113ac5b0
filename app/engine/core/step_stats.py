"""vLLM's scheduler and its steps, as `control` sees them."""

from operator import countOf
from typing import Any

from ...control import Step
from ...control.step import by_position
from ..messages.skip_drafter import MAX_GUESSES, MIN_GUESSES


def read_step(scheduled: Any, output: Any) -> Step:
    """Call it before vLLM takes the output in, which cuts the tokens after a stop."""
    drafts = scheduled.scheduled_spec_decode_tokens
    requests, verified, accepted = len(drafts), [], []
    if requests < len(scheduled.num_scheduled_tokens):
        requests += countOf(scheduled.num_scheduled_tokens.values(), 1)
    if drafts:
        verified = by_position(map(len, drafts.values()))
        accepted = by_position(map(len, output.sampled_token_ids or ()))[1:]
    return Step(
        requests,
        verified,
        accepted,
        prompt_tokens=scheduled.total_num_scheduled_tokens - requests - sum(verified),
        ended_requests=bool(scheduled.finished_req_ids),
    )


def read_outcomes(scheduled: Any, output: Any) -> dict[str, bool | None]:
    """For each request, whether its draft had a token accepted. None if it had no draft."""
    drafts = scheduled.scheduled_spec_decode_tokens
    return {
        name: len(tokens) > 1 if name in drafts else None
        for name, tokens in zip(output.req_ids, output.sampled_token_ids or (), strict=False)
    }


class Running:
    """The running requests. A resting draft model's backlog is an estimate: it sets prices only."""

    def __init__(self, scheduler: Any, backfills: bool) -> None:
        self._scheduler = scheduler
        self.backfills = backfills
        # While it rests: how far it has read in each request.
        self._read: dict[str, int] | None = None

        self.batch = 1

    def update(self, scheduled: Any) -> None:
        scheduler = self._scheduler
        self.batch = max(1, len(scheduler.running))
        # A burst is let in over several full steps. The drafter should not read the first
        # prompts only to rest once all are in.
        full = scheduled.total_num_scheduled_tokens > 0.9 * scheduler.max_num_scheduled_tokens
        if full and self.backfills:
            coming = sum(scheduler.get_request_counts())
            self.batch = max(self.batch, min(coming, scheduler.scheduler_config.max_num_seqs))

    def drafting(self, drafts: bool) -> None:
        if drafts or not self.backfills:
            self._read = None
        elif self._read is None:
            self._read = {r.request_id: r.num_computed_tokens for r in self._scheduler.running}

    def backlog(self) -> int:
        return 0 if self._read is None else sum(map(self._unread, self._scheduler.running))

    def tokens_left(self) -> float:
        running = self._scheduler.running
        return float(sum(r.max_tokens - r.num_output_tokens for r in running) / self.batch)

    def audition_backlog(self) -> int | None:
        request = self._newest()
        return None if request is None else max(MAX_GUESSES, self._unread(request))

    def audition(self) -> str | None:
        """The request that the drafter is to guess."""
        request = self._newest()
        return None if request is None else str(request.request_id)

    def _newest(self) -> Any:
        running = reversed(self._scheduler.running)
        return next((r for r in running if r.num_output_tokens >= MIN_GUESSES), None)

    def _unread(self, request: Any) -> int:
        read = (self._read or {}).get(request.request_id, 0)
        return max(0, int(request.num_computed_tokens) - read)
