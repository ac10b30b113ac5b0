"""Give each handler that has a tool or reasoning parser its stream one token at a time.

In vLLM 0.32 to 0.36, what a parser streams depends on how the tokens are grouped: with several in
one output, a tool call can lose its name or vanish. A step with a draft gives several, and vLLM
also merges the outputs that a slow client has not taken yet. So outputs are split as the handler
takes them, after any merging, and the engine's statistics still count whole steps.
"""

import asyncio
import contextlib
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextvars import ContextVar
from typing import Any

from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind

# Each handler in the app's state, with its attribute that holds the parser's class.
_HANDLERS = {
    "openai_serving_chat": "parser_cls",
    "anthropic_serving_messages": "parser_cls",
    "openai_serving_responses": "parser",
}
# A client that has stalled may have thousands of tokens waiting, and must not hold up the others.
_TOKENS_PER_TURN = 64


def parse_token_by_token(state: Any, client: Any) -> None:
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
    """Notes how much text vLLM would send with each token, if it came in a step of its own."""

    def __init__(self, detokenizer: Any) -> None:
        # vLLM holds the end of the text back, because a stop string may begin there.
        self._to_hold: int = detokenizer.stop_buffer_length
        self._lengths: deque[int] = deque()
        # Weak, or a cycle would keep each request's text until the next full collection.
        owner, decode_next = weakref.ref(detokenizer), type(detokenizer).decode_next

        def decode_and_note(token: int) -> str:
            text: str = decode_next(owner(), token)
            held = min(self._to_hold, len(text))
            self._to_hold -= held
            self._lengths.append(len(text) - held)
            return text

        detokenizer.decode_next = decode_and_note

    def split(self, whole: CompletionOutput) -> Iterator[CompletionOutput]:
        start, last = 0, max(len(whole.token_ids) - 1, 0)
        for position in range(last):
            end = start + self._lengths.popleft()
            yield CompletionOutput(
                index=whole.index,
                text=whole.text[start:end],
                token_ids=[whole.token_ids[position]],
                cumulative_logprob=None,
                logprobs=whole.logprobs and whole.logprobs[position : position + 1],
            )
            start = end
        if whole.token_ids and not whole.finished():  # A stop token is never detokenized.
            self._lengths.popleft()
        # The last token has the rest of the text, and all that vLLM reports at the finish.
        whole.text, whole.token_ids = whole.text[start:], whole.token_ids[last:]
        whole.logprobs = whole.logprobs and whole.logprobs[last:]
        yield whole


# The sequences of the stream that this task is adding to the engine, by their index.
_adding: ContextVar[dict[int, _Sequence] | None] = ContextVar("adding", default=None)


def _follow_detokenizers(processor: Any) -> None:
    add_request = processor.add_request

    def add_and_follow(request: Any, *args: Any, **kwargs: Any) -> None:
        add_request(request, *args, **kwargs)
        if (sequences := _adding.get()) is not None:
            state = processor.request_states[request.request_id]
            sequences[state.request_index] = _Sequence(state.detokenizer)

    processor.add_request = add_and_follow


class _TokenByTokenClient:
    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def generate(self, prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = self._client.generate(prompt, sampling_params, *args, **kwargs)
        streamed = sampling_params.output_kind == RequestOutputKind.DELTA
        return _token_by_token(outputs) if streamed else outputs


async def _token_by_token(
    outputs: AsyncGenerator[RequestOutput, None],
) -> AsyncGenerator[RequestOutput, None]:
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
