"""Give each handler that has a tool or reasoning parser its stream one token at a time.

In vLLM 0.32 to 0.36, what a parser streams depends on how the tokens are grouped: with several in
one output, a tool call can lose its name or vanish. A step with a draft gives several, and vLLM
also merges the outputs that a slow client has not taken yet. So outputs are split as the handler
takes them, where vLLM has no hook. The engine's statistics still count whole steps.

With a stop string, vLLM also sends a token's id before its text. A parser finds a marker by its id,
so it then cuts the text in the wrong place. Here each token waits for its text.
"""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections import deque
from collections.abc import AsyncGenerator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from starlette.datastructures import State
    from vllm import AsyncLLMEngine
    from vllm.inputs import EngineInput
    from vllm.logprobs import SampleLogprobs
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer
    from vllm.v1.engine.output_processor import OutputProcessor

Outputs = AsyncGenerator[RequestOutput, None]

# Each handler in the app's state, with its attribute that holds the parser's class.
_HANDLERS = {
    "openai_serving_chat": "parser_cls",
    "anthropic_serving_messages": "parser_cls",
    "openai_serving_responses": "parser",
}
# A client that has stalled may have thousands of tokens waiting, and must not hold up the others.
_TOKENS_PER_TURN = 64


def parse_token_by_token(state: State, client: AsyncLLMEngine) -> None:
    """A handler with no parser keeps vLLM's own client, and sends a step's tokens as one chunk."""
    parsing = [
        handler
        for name, parser in _HANDLERS.items()
        if getattr(handler := getattr(state, name), parser) is not None
    ]
    if parsing:
        _follow_detokenizers(client.output_processor)
    for handler in parsing:
        handler.engine_client = _TokenByTokenClient(client)


class _Sequence:
    """Splits one choice's outputs into single tokens, each with its own text."""

    def __init__(self, detokenizer: BaseIncrementalDetokenizer) -> None:
        # The tokens that the handler has not had yet, with their logprobs, and their text so far.
        self._waiting: deque[tuple[list[int], SampleLogprobs | None]] = deque()
        self._text = ""
        # The length of each one's text, and of later tokens' if the detokenizer is ahead.
        self._lengths = lengths = deque[int]()
        # A strong reference would make a cycle, which keeps the text until a full collection.
        owner, decode_next = weakref.ref(detokenizer), type(detokenizer).decode_next

        def decode_and_measure(token: int) -> str:
            text: str = decode_next(owner(), token)
            lengths.append(len(text))
            return text

        detokenizer.decode_next = decode_and_measure

    def split(self, output: CompletionOutput) -> list[CompletionOutput]:
        waiting, logprobs, finished = self._waiting, output.logprobs, output.finished()
        for position, token in enumerate(output.token_ids):
            waiting.append(([token], logprobs and logprobs[position : position + 1]))
        text, start, pieces = self._text + output.text, 0, []
        while len(waiting) > (1 if finished else 0):
            end = start + self._lengths[0]
            if end > len(text) and not finished:
                break  # vLLM holds the rest back, because a stop string may begin there.
            self._lengths.popleft()
            token_ids, its_logprobs = waiting.popleft()
            pieces.append(
                CompletionOutput(
                    index=output.index,
                    text=text[start:end],
                    token_ids=token_ids,
                    cumulative_logprob=None,
                    logprobs=its_logprobs,
                )
            )
            start = end
        self._text = text[start:]
        if finished:  # The last token has the rest of the text, and all that comes at the finish.
            output.text = self._text
            if waiting:
                output.token_ids, output.logprobs = waiting.pop()
            pieces.append(output)
        return pieces


# The sequences of the stream that this task is adding to the engine, by their index.
_adding: ContextVar[dict[int, _Sequence] | None] = ContextVar("adding", default=None)


def _follow_detokenizers(processor: OutputProcessor) -> None:
    add_request = processor.add_request

    def add_and_follow(request: EngineCoreRequest, *args: Any, **kwargs: Any) -> None:
        add_request(request, *args, **kwargs)
        if (sequences := _adding.get()) is not None:
            state = processor.request_states[request.request_id]
            sequences[state.request_index] = _Sequence(state.detokenizer)

    processor.add_request = add_and_follow  # type: ignore[method-assign]


class _TokenByTokenClient:
    def __init__(self, client: AsyncLLMEngine) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def generate(
        self, prompt: EngineInput, sampling_params: SamplingParams, *args: object, **kwargs: object
    ) -> Outputs:
        outputs = self._client.generate(prompt, sampling_params, *args, **kwargs)
        streamed = sampling_params.output_kind == RequestOutputKind.DELTA
        return _token_by_token(outputs) if streamed else outputs


async def _token_by_token(outputs: Outputs) -> Outputs:
    sequences: dict[int, _Sequence] = {}
    async with contextlib.aclosing(outputs):
        before = _adding.set(sequences)
        try:  # `generate` adds the request when it is first awaited.
            whole = await anext(outputs, None)
        finally:
            _adding.reset(before)
        while whole is not None:
            pieces = [piece for one in whole.outputs for piece in sequences[one.index].split(one)]
            finished = whole.finished
            for count, piece in enumerate(pieces, 1):
                # The handlers keep only the latest output, so one object serves for every piece.
                whole.outputs, whole.finished = [piece], finished and count == len(pieces)
                yield whole
                if count % _TOKENS_PER_TURN == 0:
                    await asyncio.sleep(0)
            whole = await anext(outputs, None)
