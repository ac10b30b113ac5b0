"""Count each request's tokens and steps, and keep the tokens for `--record`, on every route."""

import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason

from ... import request_context
from ...request_context import Usage
from ...request_kinds import sampling_kind
from ...speculation.lookup.prediction_counts import counts_of, looked_up_of

# A sequence that never reaches the engine core is never reported, so the oldest are forgotten.
_MAX_UNREPORTED = 1 << 16


def ask_for_acceptance(config: VllmConfig) -> bool:
    """Have the engine core report each request's drafts.

    Returns True if the user did not ask for those reports, so that they stay out of the responses.
    """
    observability = config.observability_config
    if config.speculative_config is None or observability.per_request_spec_decode_metrics != "none":
        return False
    observability.per_request_spec_decode_metrics = "summary"
    return True


def count_usage(
    processor: Any,
    *,
    hide_acceptance: bool,
    count_drafts: Callable[[str | None, str, Mapping[str, int]], None] | None,
) -> None:
    """Wrap vLLM's output processor, the one place that sees every step of every request.

    `count_drafts` gets a key's name, a kind of request, and a sequence's draft tokens. Those of an
    aborted sequence arrive after its request has ended.
    """
    add_request, process_outputs = processor.add_request, processor.process_outputs
    states = processor.request_states
    unreported: dict[str, tuple[str | None, str]] = {}

    def add_and_mark(request: EngineCoreRequest, *args: Any, **kwargs: Any) -> None:
        add_request(request, *args, **kwargs)
        if (ctx := request_context.current.get()) is not None:
            state = states[request.request_id]
            usage = ctx.usage = ctx.usage or Usage()
            state.draftgate_usage = usage
            if state.request_index == 0 and not usage.searches_beams:
                usage.prompt_tokens += state.prompt_len
            assert request.sampling_params is not None
            assert request.external_req_id is not None
            usage.structured |= request.sampling_params.structured_outputs is not None
            ctx.kind = ctx.kind or sampling_kind(
                usage.structured, request.sampling_params.temperature
            )
            if count_drafts is not None:
                unreported[request.request_id] = ctx.key_name, ctx.kind
                if len(unreported) > _MAX_UNREPORTED + len(states):
                    del unreported[next(iter(unreported))]
            if ctx.transcript is not None and not usage.searches_beams:
                state.draftgate_answer = ctx.transcript.add_answer(
                    request.external_req_id, request.prompt_token_ids
                )

    def process_and_count(outputs: list[EngineCoreOutput], *args: Any, **kwargs: Any) -> Any:
        statistics = args[1] if len(args) > 1 else kwargs.get("iteration_stats")
        steps = []
        for output in outputs:
            state = states.get(output.request_id)
            if (usage := getattr(state, "draftgate_usage", None)) is not None:
                made = len(output.new_token_ids)
                steps.append((usage, state, state.is_prefilling, output, made))
            if (drafts := output.spec_decode_metrics) is not None:
                accepted = sum(n * m for n, m in enumerate(drafts.histogram))
                # From 0.35, vLLM may verify fewer tokens than it drafted.
                verified = getattr(drafts, "num_verified_tokens", drafts.num_draft_tokens)
                if usage is not None:
                    usage.verified_tokens += verified
                    usage.accepted_tokens += accepted
                if count_drafts is not None and (whose := unreported.pop(output.request_id, None)):
                    counts = {"verified_tokens": verified, "accepted_tokens": accepted}
                    count_drafts(*whose, counts | {"lookup_accepted_tokens": looked_up_of(output)})
                if hide_acceptance:  # vLLM would put it in the response.
                    output.spec_decode_metrics = None
        result = process_outputs(outputs, *args, **kwargs)
        # Only now, because vLLM drops the tokens that follow a stop string.
        for usage, state, prefill, output, made in steps:
            tokens = len(output.new_token_ids)
            if statistics is not None:  # vLLM has counted the dropped tokens too.
                statistics.num_generation_tokens -= made - tokens
            usage.output_tokens += tokens
            if usage.searches_beams:
                usage.beam_tokens += tokens
            if (answer := getattr(state, "draftgate_answer", None)) is not None:
                answer.token_ids += output.new_token_ids
                if output.request_id not in states:
                    # A stop string is found here, so the engine core's output gives no reason.
                    reason = output.finish_reason if tokens == made else None
                    answer.finish_reason = "stop" if reason is None else str(reason)
            usage.failed |= output.finish_reason == FinishReason.ERROR
            if (prediction := counts_of(output)) is not None:
                usage.accepted_prediction_tokens += min(prediction.accepted, tokens)
                usage.rejected_prediction_tokens += prediction.rejected
            if not prefill:
                usage.decode_steps += 1
                usage.decode_tokens += tokens
            elif usage.first_token_at is None:
                usage.first_token_at = time.perf_counter()
        return result

    processor.add_request, processor.process_outputs = add_and_mark, process_and_count


def count_beam_search(handler: Any) -> None:
    """Beam search makes a request for each beam and step, so only its result is counted.

    Until there is one, the token of each beam and step counts, so an aborted search is not free.
    """
    search = handler.beam_search

    async def beam_search(prompt: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        usage = Usage()
        if (ctx := request_context.current.get()) is not None:
            usage = ctx.usage = ctx.usage or usage
        usage.searches_beams = True
        usage.open_searches += 1
        usage.prompt_tokens += len(prompt.get("prompt_token_ids") or ())
        async for result in search(prompt, *args, **kwargs):
            usage.open_searches -= 1
            if not usage.open_searches:
                usage.output_tokens -= usage.beam_tokens
                usage.beam_tokens = 0
            usage.output_tokens += sum(len(beam.token_ids) for beam in result.outputs)
            if ctx is not None and ctx.transcript is not None:
                for beam in result.outputs:
                    answer = ctx.transcript.add_answer(result.request_id, result.prompt_token_ids)
                    answer.token_ids += beam.token_ids
                    answer.finish_reason = beam.finish_reason
            yield result

    handler.beam_search = beam_search
