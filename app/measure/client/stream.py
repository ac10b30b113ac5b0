"""Send one request, streamed wherever vLLM allows it, and time it."""

import json
import re
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

import httpx

from ...utils.text import printable

# vLLM does not stream a request that has one of these fields.
UNSTREAMED = ("use_beam_search", "prompt_logprobs")
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")


@dataclass(frozen=True)
class Sample:
    """The timing of one request."""

    tokens: int
    # The TTFT, and the time from the first token to the last.
    first_token_seconds: float
    decode_seconds: float
    # A request with `n` has several answers, which are decoded side by side.
    answers: int = 1
    # When the request was due, in seconds from the start of its run.
    due_seconds: float = 0
    # The first answer, without its reasoning, for the conversation's next turn.
    text: str = field(default="", repr=False)
    # An answer that is not streamed comes whole, so its TTFT is all of its time.
    streamed: bool = True

    @property
    def seconds_per_token(self) -> float | None:
        """The TPOT. With a drafter one chunk carries several tokens, so it is not the ITL."""
        if not self.streamed:  # Its prefill cannot be told from its decode.
            return self.seconds * self.answers / self.tokens if self.tokens else None
        decoded = self.tokens / self.answers - 1
        return self.decode_seconds / decoded if decoded > 0 else None

    @property
    def seconds(self) -> float:
        return self.first_token_seconds + self.decode_seconds


class RequestFailed(Exception):
    pass


async def timed_request(
    client: httpx.AsyncClient,
    url: str,
    body: dict[str, Any],
    clock: Callable[[], float] = time.perf_counter,
) -> Sample:
    streamed = not any(map(body.get, UNSTREAMED))
    content = json.dumps(body | _STREAM if streamed else body)
    headers = {"Content-Type": "application/json"}
    started = clock()
    first = last = tokens = None
    finished = 0
    pieces: list[str] = []
    try:
        async with client.stream("POST", url, content=content, headers=headers) as response:
            if response.status_code != httpx.codes.OK:
                await response.aread()
                raise RequestFailed(with_hint(describe_refusal(response)))
            async for event in events_of(response) if streamed else _as_one_event(response):
                if event.get("error") or event.get("object") == "error":
                    raise RequestFailed(f"an error in the stream: {_message(event)}")
                for choice in event.get("choices") or ():
                    finished += bool(choice.get("finish_reason"))
                    if choice.get("finish_reason") in ("abort", "error"):
                        raise RequestFailed(f"the finish reason was {choice['finish_reason']}")
                    if _has_output(choice):
                        last = clock()
                        first = last if first is None else first
                    if not choice.get("index"):
                        said = choice.get("delta") or choice.get("message") or {}
                        pieces.append(str(said.get("content") or ""))
                if usage := event.get("usage"):
                    tokens = int(usage["completion_tokens"])
    except httpx.HTTPError as error:
        raise RequestFailed(describe_error(error)) from error
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise RequestFailed("the stream is not in OpenAI's format") from error

    if not finished or first is None or last is None:
        raise RequestFailed("the stream ended before the answer did")
    if tokens is None:
        raise RequestFailed("the server sent no usage, so its tokens cannot be counted")
    return Sample(tokens, first - started, last - first, finished, 0, "".join(pieces), streamed)


async def _as_one_event(response: httpx.Response) -> AsyncIterator[Any]:
    yield json.loads(await response.aread())


async def events_of(response: httpx.Response) -> AsyncIterator[Any]:
    # aiter_lines() would also split at U+2028 and other characters that a model may write.
    pending = b""
    async for chunk in response.aiter_bytes():
        *lines, pending = (pending + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"[DONE]", b""):
                yield json.loads(data)


def _has_output(choice: dict[str, Any]) -> bool:
    """A chat stream opens with a chunk that holds only the role."""
    delta = choice.get("delta") or {}
    return bool(
        choice.get("text")
        or choice.get("token_ids")
        or choice.get("finish_reason")
        or any(delta.get(name) for name in _OUTPUT_FIELDS)
    )


def describe_error(error: Exception) -> str:
    if isinstance(error, httpx.TimeoutException):
        return "no answer within --timeout"
    return _short(str(error) or type(error).__name__)


def describe_refusal(response: httpx.Response) -> str:
    try:
        detail = _message(response.json())
    except (ValueError, AttributeError):
        detail = _short(response.reason_phrase)
    return f"HTTP {response.status_code}: {detail}"


def _message(body: dict[str, Any]) -> str:
    error = body.get("error") or body
    return _short(str(error.get("message", error) if isinstance(error, dict) else error))


def _short(text: str) -> str:
    return printable(text[:300]).rstrip(". ")


# The patterns match vLLM's and Draftgate's messages. The first that matches gives the hint.
_HINTS = (
    (
        r"tool.call.parser|enable.auto.tool.choice",
        "Its record has tools, so serve with --enable-auto-tool-choice and --tool-call-parser",
    ),
    (
        r"context length|max_model_len|maximum model length|too long",
        "Lower --max-tokens, or raise the server's --max-model-len",
    ),
    (r"chat template", "Serve with --chat-template, or use --endpoint completions"),
    (r"^HTTP 413", "Raise the server's --max-body-bytes"),
    (r"^HTTP (429|503)", "Lower the load, or see the server's log"),
    (r"^HTTP 404.*model", "Check --model"),
    (r"^HTTP (400|422)", "Serve a model that takes this request, or take it out of the workload"),
)


def with_hint(refusal: str) -> str:
    """Add what to do about a request that the server refused."""
    hint = next((hint for cause, hint in _HINTS if re.search(cause, refusal)), None)
    return f"{refusal}. {hint}" if hint else refusal
