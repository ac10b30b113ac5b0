"""Read a request body within its limits of size, time and shape, before anything parses it."""

import asyncio
import time
from collections import deque
from itertools import accumulate

from starlette.datastructures import Headers
from starlette.types import Message, Receive

from ..config.deployment import Server
from ..errors import RequestError
from ..request_context import RequestContext

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes, 1 and -1.
# A body up to this size does not count in the budget, so large bodies cannot starve small ones.
_SMALL_BODY = 64 << 10
# A body that takes more seconds than this to parse first lets other tasks run for as long.
_PARSE_PAUSE = 0.05


class JsonShape:
    """The depth and item count of JSON that arrives in chunks, with no Python loop over bytes."""

    def __init__(self) -> None:
        self.max_depth = 0
        self._depth = 0
        self._containers = 0
        self._quotes = 0
        self._commas = 0
        self._backslash = b""

    @property
    def items(self) -> int:
        """The number of strings, objects and arrays."""
        return self._containers + self._quotes // 2

    @property
    def numbers(self) -> int:
        """A lower bound. Numbers have their own limit, as a prompt may be a million token ids."""
        return self._commas + 1 - self.items

    def feed(self, chunk: bytes) -> None:
        text = (self._backslash + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if text.endswith(b"\\") else b""
        parts = text.translate(_DEPTH_CHANGES, _NOT_STRUCTURE).split(b'"')
        outside = b"".join(parts[self._quotes % 2 :: 2])  # Every other part is inside a string.
        steps = outside.replace(b",", b"")
        self._commas += len(outside) - len(steps)
        self._quotes += len(parts) - 1
        depths = accumulate(memoryview(steps).cast("b"), initial=self._depth)
        self.max_depth = max(self.max_depth, max(depths))
        opened = steps.count(1)
        self._containers += opened
        self._depth += 2 * opened - len(steps)


def is_json(headers: Headers) -> bool:
    return "json" in headers.get("content-type", "json").lower()


class BodyReader:
    """Reads bodies, and counts the bytes of those in flight against one budget."""

    def __init__(self, limits: Server) -> None:
        self._limits = limits
        self._reserved = 0
        self._parsing, self._parsed_at = asyncio.Lock(), 0.0

    async def read(self, ctx: RequestContext, headers: Headers, receive: Receive) -> Receive | None:
        """A `receive` that replays the body, or None if the client left."""
        limits = self._limits
        self._check_room(ctx, int(headers.get("content-length", 0)))
        shape = JsonShape() if is_json(headers) else None
        messages: deque[Message] = deque()
        size = 0
        try:
            async with asyncio.timeout(limits.client_timeout):
                while (message := await receive())["type"] == "http.request":
                    chunk = message.get("body", b"")
                    size += len(chunk)
                    # Reserve only the bytes that have arrived. Otherwise a client could use up
                    # the budget with a Content-Length alone.
                    self._check_room(ctx, size)
                    self.reserve(ctx, size if size > _SMALL_BODY else 0)
                    if shape is not None:
                        _check_shape(shape, chunk, limits)
                    messages.append(message)
                    if not message.get("more_body", False):
                        break
                else:
                    return None
        except TimeoutError:
            text = f"The body did not arrive in {limits.client_timeout} s (--client-timeout)."
            raise RequestError(408, f"{text} Send it again.", reason="timeout") from None
        if shape is not None and (seconds := _parsing_seconds(size, shape)) > _PARSE_PAUSE:
            await self._wait_for_turn(seconds)

        async def replay() -> Message:
            return messages.popleft() if messages else await receive()

        return replay

    def reserve(self, ctx: RequestContext, size: int) -> None:
        """Set the request's reservation to `size` bytes. 0 releases it."""
        self._reserved += size - ctx.body_bytes
        ctx.body_bytes = size

    def _check_room(self, ctx: RequestContext, size: int) -> None:
        if size > (limit := self._limits.max_body_bytes):
            message = f"The body is over {limit} bytes (--max-body-bytes)."
            raise RequestError(413, f"{message} Send less in one request.", reason="body")
        budget = self._limits.body_budget
        if size > _SMALL_BODY and self._reserved - ctx.body_bytes + size > budget:
            cause = f"Other requests' bodies fill the limit of {budget} bytes"
            message = f"{cause} (--max-total-body-bytes). Send the request again shortly."
            raise RequestError(503, message, reason="bodies")

    async def _wait_for_turn(self, seconds: float) -> None:
        """Space slow parses out, so that streams and probes run between them.

        A thread would not help, because parsing holds the GIL.
        """
        async with self._parsing:
            await asyncio.sleep(self._parsed_at - time.monotonic())
            # A separate sleep, so that the pause survives if the last parse overran its estimate.
            await asyncio.sleep(_PARSE_PAUSE)
            self._parsed_at = time.monotonic() + seconds


def _parsing_seconds(size: int, shape: JsonShape) -> float:
    """An estimate of the time to parse and validate the body."""
    return 1e-8 * size + 1.5e-7 * shape.numbers + 4e-6 * shape.items


def _check_shape(shape: JsonShape, chunk: bytes, limits: Server) -> None:
    if b"\0" in chunk:  # Python would read UTF-16, whose escapes `JsonShape` does not know.
        raise RequestError(400, "The body is not JSON in UTF-8. Send it as UTF-8.", reason="json")
    shape.feed(chunk)
    if shape.max_depth > (limit := limits.max_json_depth):
        message = f"The JSON is nested more than {limit} deep (--max-json-depth). Flatten it."
        raise RequestError(400, message, reason="json")
    if shape.items > (limit := limits.max_json_items):
        message = f"The JSON has over {limit} strings, objects and arrays (--max-json-items)."
        raise RequestError(413, f"{message} Send less in one request.", reason="json")
    if shape.numbers > (limit := limits.max_json_numbers):
        message = f"The JSON has over {limit} token ids or other numbers (--max-json-numbers)."
        raise RequestError(400, f"{message} Send less in one request.", reason="json")
