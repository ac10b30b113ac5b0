"""Read a finished step from vLLM's `SchedulerOutput` and `ModelRunnerOutput`.

Call these before vLLM's `update_from_output`, which cuts off the tokens after a stop.
"""

from operator import countOf
from typing import Any

from ...control import Step
from ...control.lookup.planner import VerifiedDraft
from ...control.step import by_position


def read_step(scheduled: Any, output: Any) -> Step:
    drafts = scheduled.scheduled_spec_decode_tokens
    num_decode_reqs, verified, accepted = len(drafts), [], []
    if num_decode_reqs < len(scheduled.num_scheduled_tokens):
        num_decode_reqs += countOf(scheduled.num_scheduled_tokens.values(), 1)
    if drafts:
        verified = by_position(map(len, drafts.values()))
        accepted = by_position(map(len, output.sampled_token_ids or ()))[1:]
    prompt_tokens = scheduled.total_num_scheduled_tokens - num_decode_reqs - sum(verified)
    return Step(num_decode_reqs, verified, accepted, prompt_tokens)


def read_verified_drafts(scheduled: Any, output: Any) -> list[VerifiedDraft]:
    """One for each request that was decoding, even if it had no draft."""
    drafts, counts = scheduled.scheduled_spec_decode_tokens, scheduled.num_scheduled_tokens
    return [
        VerifiedDraft(req_id, len(drafts.get(req_id, ())), tokens)
        for req_id, tokens in zip(output.req_ids, output.sampled_token_ids or (), strict=False)
        if tokens and (req_id in drafts or counts.get(req_id) == 1)
    ]
