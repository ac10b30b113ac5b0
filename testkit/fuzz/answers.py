"""Send one request, and judge its answer as a client would."""

import json
from dataclasses import dataclass
from typing import Any

import aiohttp

# In every prompt, so that it can be looked for in errors, logs and metrics.
SECRET = "zebra-quartz"
_LONGEST_ERROR = 4000
_LAST_EVENTS = ("data: [DONE]", "event: message_stop", "event: response.")


@dataclass(frozen=True)
class Answer:
    status: int
    text: str
    streamed: bool = False
    retry_after: str | None = None

    @property
    def events(self) -> list[str]:
        return self.text.strip().split("\n\n") if self.streamed else []

    @property
    def error_event(self) -> str | None:
        starts = ('data: {"error"', "event: error")
        return next((event for event in self.events if event.startswith(starts)), None)

    @property
    def complete(self) -> bool:
        ended = not self.streamed or self.events[-1].startswith(_LAST_EVENTS)
        return self.status == 200 and ended and self.error_event is None

    @property
    def fault(self) -> str | None:
        """What is wrong with the answer, if it is neither complete nor a clean refusal."""
        if self.status == 200:
            # Only generating shows that no output fits a format.
            clean = self.complete or '"code":400' in (self.error_event or "")
            return None if clean else f"a broken stream: {self.text[-300:]}"
        if self.status == 500 or (self.status == 503 and self.retry_after is None):
            return f"status {self.status}: {self.text[:300]}"
        if not _is_openai_error(self.text):
            return f"an error of another shape: {self.text[:300]}"
        if len(self.text) > _LONGEST_ERROR or SECRET in self.text:
            return f"an error that is long or holds the prompt: {self.text[:600]}"
        return None


def _is_openai_error(text: str) -> bool:
    try:
        return bool(json.loads(text)["error"].keys() >= {"message", "type", "param", "code"})
    except (ValueError, KeyError, TypeError, AttributeError):
        return False


def session(url: str, seconds: float = 120) -> aiohttp.ClientSession:
    """aiohttp, because httpx slows down with hundreds of connections."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    return aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(seconds))


async def read(response: aiohttp.ClientResponse, start: bytes = b"") -> Answer:
    text = (start + await response.content.read()).decode(errors="replace")
    streamed = response.content_type == "text/event-stream"
    return Answer(response.status, text, streamed, response.headers.get("retry-after"))


async def post(client: aiohttp.ClientSession, route: str, body: Any) -> Answer:
    async with client.post(route, json=body) as response:
        return await read(response)


def plain_request(route: str, model: str, text: str, tokens: int) -> dict[str, Any]:
    """The smallest valid body for a route that generates text."""
    messages = [{"role": "user", "content": text}]
    fields: dict[str, dict[str, Any]] = {
        "/v1/completions": {"prompt": text, "max_tokens": tokens},
        "/v1/chat/completions": {"messages": messages, "max_tokens": tokens},
        "/v1/chat/completions/batch": {"messages": [messages, messages], "max_tokens": tokens},
        "/v1/responses": {"input": text, "max_output_tokens": tokens},
        "/v1/messages": {"messages": messages, "max_tokens": tokens},
        "/v1/messages/count_tokens": {"messages": messages},
        "/tokenize": {"prompt": text},
        "/detokenize": {"tokens": [5, 6]},
    }
    return {"model": model, **fields.get(route, {})}
