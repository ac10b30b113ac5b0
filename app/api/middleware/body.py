"""Read bodies within their limits of size, time and shape. Nothing parses one before that."""

import asyncio
import time
from collections import deque
from itertools import accumulate

from starlette.datastructures import Headers
from starlette.types import Message, Receive

from ...config.deployment import Server
from ...errors import RequestError
from ...request_context import RequestContext

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes, 1 and -1.
# A body up to this size is not in the budget, so that large ones cannot keep it out.
_SMALL = 64 << 10
# In seconds. It comes before each body that takes longer than that to parse.
_PAUSE = 0.05


class JsonShape:
    """The depth and the item count of JSON that arrives in pieces, at the speed of C."""

    def __init__(self) -> None:
        self.deepest = 0
        self._depth = 0
        self._containers = 0
        self._quotes = 0
        self._commas = 0
        self._backslash = b""

    @property
    def items(self) -> int:
        """Strings, objects and arrays."""
        return self._containers + self._quotes // 2

    @property
    def numbers(self) -> int:
        """At least so many. They are cheaper than items, and a prompt may be a million of them."""
        return self._commas + 1 - self.items

    def feed(self, piece: bytes) -> None:
        text = (self._backslash + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if text.endswith(b"\\") else b""
        parts = text.translate(_STEPS, _NOT_STRUCTURE).split(b'"')
        outside = b"".join(parts[self._quotes % 2 :: 2])  # Every other part is inside a string.
        steps = outside.replace(b",", b"")
        self._commas += len(outside) - len(steps)
        self._quotes += len(parts) - 1
        depths = accumulate(memoryview(steps).cast("b"), initial=self._depth)
        self.deepest = max(self.deepest, max(depths))
        opened = steps.count(1)
        self._containers += opened
        self._depth += 2 * opened - len(steps)


def is_json(headers: Headers) -> bool:
    return "json" in headers.get("content-type", "json").lower()


class Bodies:
    """The bodies that are being read or answered."""

    def __init__(self, limits: Server) -> None:
        self._limits = limits
        self._held = 0
        self._parsing, self._parsed_at = asyncio.Lock(), 0.0

    async def read(self, ctx: RequestContext, headers: Headers, receive: Receive) -> Receive | None:
        """A `receive` that gives the body again, or None if the client left."""
        limits = self._limits
        self._check_room(ctx, int(headers.get("content-length", 0)))
        shape = JsonShape() if is_json(headers) else None
        messages: deque[Message] = deque()
        size = 0
        try:
            async with asyncio.timeout(limits.client_timeout):
                while (message := await receive())["type"] == "http.request":
                    piece = message.get("body", b"")
                    size += len(piece)
                    # Only what has arrived is held, or a promised body could keep others out.
                    self._check_room(ctx, size)
                    self.hold(ctx, size if size > _SMALL else 0)
                    if shape is not None:
                        _check_shape(shape, piece, limits)
                    messages.append(message)
                    if not message.get("more_body", False):
                        break
                else:
                    return None
        except TimeoutError:
            text = f"The body did not arrive in {limits.client_timeout} s (--client-timeout)."
            raise RequestError(408, f"{text} Send it again.", reason="timeout") from None
        if shape is not None and (seconds := _parsing_seconds(size, shape)) > _PAUSE:
            await self._wait_for_turn(seconds)

        async def replay() -> Message:
            return messages.popleft() if messages else await receive()

        return replay

    def hold(self, ctx: RequestContext, size: int) -> None:
        """Have the exchange hold this many bytes in all. 0 gives them back."""
        self._held += size - ctx.body_bytes
        ctx.body_bytes = size

    def _check_room(self, ctx: RequestContext, size: int) -> None:
        _check_size(size, self._limits)
        budget = self._limits.body_budget
        if size > _SMALL and self._held - ctx.body_bytes + size > budget:
            cause = f"The server holds its limit of {budget} bytes of bodies"
            message = f"{cause} (--max-total-body-bytes). Send the request again shortly."
            raise RequestError(503, message, reason="bodies")

    async def _wait_for_turn(self, seconds: float) -> None:
        """Parsing holds the GIL, so no thread helps. Streams and probes run between two bodies."""
        async with self._parsing:
            await asyncio.sleep(self._parsed_at - time.monotonic())
            await asyncio.sleep(_PAUSE)  # Apart, in case the body before took longer than that.
            self._parsed_at = time.monotonic() + seconds


def _parsing_seconds(size: int, shape: JsonShape) -> float:
    """Roughly, with validation."""
    return 1e-8 * size + 1.5e-7 * shape.numbers + 4e-6 * shape.items


def _check_size(size: int, limits: Server) -> None:
    if size > (most := limits.max_body_bytes):
        message = f"The body is over {most} bytes (--max-body-bytes). Send less in one request."
        raise RequestError(413, message, reason="body")


def _check_shape(shape: JsonShape, piece: bytes, limits: Server) -> None:
    if b"\0" in piece:  # Python would read UTF-16, whose escapes `JsonShape` does not know.
        raise RequestError(400, "The body is not JSON in UTF-8. Send it as UTF-8.", reason="json")
    shape.feed(piece)
    if shape.deepest > (most := limits.max_json_depth):
        message = f"The JSON is nested more than {most} deep (--max-json-depth). Flatten it."
        raise RequestError(400, message, reason="json")
    if shape.items > (most := limits.max_json_items):
        message = f"The JSON has over {most} strings, objects and arrays (--max-json-items)."
        raise RequestError(413, f"{message} Send less in one request.", reason="json")
    if shape.numbers > (most := limits.max_json_numbers):
        message = f"The JSON has over {most} token ids or other numbers (--max-json-numbers)."
        raise RequestError(400, f"{message} Send less in one request.", reason="json")
