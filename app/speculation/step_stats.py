"""Read a finished step from vLLM's `SchedulerOutput` and `ModelRunnerOutput`, or correct it.

Call these before vLLM's `update_from_output`, which cuts off the tokens after a stop.
"""

from itertools import compress, repeat
from operator import countOf

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from .lookup.planning.planner import VerifiedDrafts
from .policy import Step
from .policy.step import by_position


def read_step(scheduled: SchedulerOutput, output: ModelRunnerOutput) -> Step:
    drafts = scheduled.scheduled_spec_decode_tokens
    num_decode_reqs, verified, accepted = len(drafts), [], []
    if num_decode_reqs < len(scheduled.num_scheduled_tokens):
        num_decode_reqs += countOf(scheduled.num_scheduled_tokens.values(), 1)
    if drafts:
        verified = by_position(map(len, drafts.values()))
        accepted = by_position(map(len, output.sampled_token_ids or ()))[1:]
    prompt_tokens = scheduled.total_num_scheduled_tokens - num_decode_reqs - sum(verified)
    return Step(num_decode_reqs, verified, accepted, prompt_tokens)


def read_verified_drafts(scheduled: SchedulerOutput, output: ModelRunnerOutput) -> VerifiedDrafts:
    drafts, counts = scheduled.scheduled_spec_decode_tokens, scheduled.num_scheduled_tokens
    sampled = output.sampled_token_ids or ()
    if len(drafts) == len(sampled) and all(sampled):  # The usual step has a quicker path.
        lengths = list(map(len, map(drafts.__getitem__, output.req_ids)))
        return VerifiedDrafts(output.req_ids, lengths, sampled)
    decoded = [
        tokens and (req_id in drafts or counts.get(req_id) == 1)
        for req_id, tokens in zip(output.req_ids, sampled, strict=False)
    ]
    req_ids = list(compress(output.req_ids, decoded))
    num_verified = list(map(len, map(drafts.get, req_ids, repeat(()))))
    return VerifiedDrafts(req_ids, num_verified, list(compress(sampled, decoded)))


def discount_padding(
    scheduled: SchedulerOutput, output: ModelRunnerOutput, padding: dict[str, int]
) -> None:
    """Keep the tokens that only fill a draft up to the batch's width out of vLLM's statistics.

    vLLM would count them as drafted and rejected, so the acceptance rate would read low.
    """
    if getattr(output, "num_verified_tokens_per_req", None) is not None:
        # From 0.35 the worker counts. It takes every column for a draft, even one that is cut off.
        drafts = scheduled.scheduled_spec_decode_tokens
        counts = [len(drafts.get(req_id, ())) - padding.get(req_id, 0) for req_id in output.req_ids]
        output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req = counts  # type: ignore[attr-defined]
    elif padding:
        # Before 0.35, vLLM leaves out the tokens that a grammar forbids, so these join them.
        for req_id, count in (getattr(scheduled, "num_invalid_spec_tokens", None) or {}).items():
            padding[req_id] = max(count, padding.get(req_id, 0))
        scheduled.num_invalid_spec_tokens = padding
