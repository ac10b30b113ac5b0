"""Count each request's tokens and steps, whatever its route and whether or not it is streamed."""

import time
from typing import Any

from vllm.v1.engine import FinishReason

from app import exchange
from app.engine.lookup import wire
from app.exchange import Usage


def ask_for_acceptance(config: Any) -> bool:
    """Have the engine core report each request's drafts. True if that is for us alone."""
    observability = config.observability_config
    if config.speculative_config is None or observability.per_request_spec_decode_metrics != "none":
        return False
    observability.per_request_spec_decode_metrics = "summary"
    return True


def count_usage(processor: Any, *, hide_acceptance: bool) -> None:
    """Wrap vLLM's output processor, the one place that sees every step of every request."""
    add_request, process_outputs = processor.add_request, processor.process_outputs
    states = processor.request_states

    def add_and_mark(request: Any, *args: Any, **kwargs: Any) -> None:
        add_request(request, *args, **kwargs)
        if (asking := exchange.current.get()) is not None:
            state = states[request.request_id]
            usage = asking.usage = asking.usage or Usage()
            state.draftgate_usage = usage
            if state.request_index == 0:
                usage.prompt_tokens += state.prompt_len
            usage.structured |= request.sampling_params.structured_outputs is not None

    def process_and_count(outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        steps = []
        for output in outputs:
            state = states.get(output.request_id)
            predicted = _take_prediction_counts(output) if output.trace_headers else None
            if (usage := getattr(state, "draftgate_usage", None)) is not None:
                steps.append((usage, state.is_prefilling, output, predicted))
            if (drafts := output.spec_decode_metrics) is not None:
                if usage is not None:
                    usage.verified_tokens += drafts.num_draft_tokens
                    usage.accepted_tokens += sum(n * m for n, m in enumerate(drafts.histogram))
                if hide_acceptance:  # vLLM would put it in the response.
                    output.spec_decode_metrics = None
        result = process_outputs(outputs, *args, **kwargs)
        # Only now, because vLLM drops the tokens that follow a stop string.
        for usage, prefill, output, predicted in steps:
            tokens = len(output.new_token_ids)
            usage.output_tokens += tokens
            usage.failed |= output.finish_reason == FinishReason.ERROR
            if predicted is not None:
                usage.accepted_prediction_tokens += min(predicted[0], tokens)
                usage.rejected_prediction_tokens += predicted[1]
            if not prefill:
                usage.decode_steps += 1
                usage.decode_tokens += tokens
            elif usage.first_token_at is None:
                usage.first_token_at = time.perf_counter()
        return result

    processor.add_request, processor.process_outputs = add_and_mark, process_and_count


def _take_prediction_counts(output: Any) -> tuple[int, int] | None:
    """Accepted and rejected. The other headers stay, for vLLM's tracing."""
    headers = dict(output.trace_headers)
    if (counts := headers.pop(wire.COUNTS, None)) is None:
        return None
    output.trace_headers = headers or None
    accepted, rejected = counts.split(",")
    return int(accepted), int(rejected)
