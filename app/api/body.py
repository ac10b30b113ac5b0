"""Read a body within its limits of size, time and shape. Nothing parses it before that."""

import asyncio
from collections import deque
from itertools import accumulate

from starlette.datastructures import Headers
from starlette.types import Message, Receive

from app.config.deployment import Server
from app.exchange import RequestError

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes, 1 and -1.


class JsonShape:
    """The depth and the item count of JSON that arrives in pieces, at the speed of C."""

    def __init__(self) -> None:
        self.deepest = 0
        self._depth = 0
        self._containers = 0
        self._quotes = 0
        self._backslash = b""

    @property
    def items(self) -> int:
        """Strings, objects and arrays. Numbers are cheap, and a prompt may be a million of them."""
        return self._containers + self._quotes // 2

    def feed(self, piece: bytes) -> None:
        text = (self._backslash + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if text.endswith(b"\\") else b""
        parts = text.translate(_STEPS, _NOT_STRUCTURE).split(b'"')
        steps = b"".join(parts[self._quotes % 2 :: 2])  # Every other part is inside a string.
        self._quotes += len(parts) - 1
        depths = accumulate(memoryview(steps).cast("b"), initial=self._depth)
        self.deepest = max(self.deepest, max(depths))
        opened = steps.count(1)
        self._containers += opened
        self._depth += 2 * opened - len(steps)


def is_json(headers: Headers) -> bool:
    return "json" in headers.get("content-type", "json").lower()


async def read_body(headers: Headers, receive: Receive, limits: Server) -> Receive | None:
    """A `receive` that gives the body again, or None if the client left."""
    _check_size(int(headers.get("content-length", 0)), limits)
    shape = JsonShape() if is_json(headers) else None
    messages: deque[Message] = deque()
    size = 0
    try:
        async with asyncio.timeout(limits.client_timeout):
            while (message := await receive())["type"] == "http.request":
                piece = message.get("body", b"")
                size += len(piece)
                _check_size(size, limits)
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

    async def replay() -> Message:
        return messages.popleft() if messages else await receive()

    return replay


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
