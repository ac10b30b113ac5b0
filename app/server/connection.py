"""uvicorn's HTTP connection, with the limits that no middleware can see.

uvicorn has no timeout and no size limit for a request's headers, and buffers a response for ever
if the client has stopped reading.
"""

import asyncio
from http import HTTPStatus
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..asgi import error_body
from ..errors import RequestError

_TICK = 1  # Seconds between two checks of the timeouts.


class JoinedWrites:
    """A transport that sends all the writes of one event loop iteration in one system call.

    Without it, the first step of a stream makes two calls, and the last makes four.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._loop = loop
        self._pieces: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._pieces:
            self._loop.call_soon(self._flush)
        self._pieces.append(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        pieces, self._pieces = self._pieces, []
        if pieces and not self._transport.is_closing():
            self._transport.write(b"".join(pieces))


class Connection(HttpToolsProtocol):
    def __init__(self, *args: Any, timeout: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._timeout = timeout
        self._header_bytes: int | None = None  # None unless headers are arriving.
        self._unsent = 0  # The bytes in the write buffer at the last tick.
        self._unread_for = self._idle_for = 0  # In seconds.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast("asyncio.Transport", JoinedWrites(transport, self.loop)))
        self._timer = self.loop.call_later(_TICK, self._tick)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > (limit := self.config.h11_max_incomplete_event_size or 1 << 22):
                self._send_error(431, f"The headers are over {limit} bytes. Send fewer.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes, self._idle_for = None, 0
        super().on_headers_complete()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unread_for = 0

    def send_400_response(self, msg: str) -> None:
        self._send_error(400, "The request is not valid HTTP/1.1. Check the URL's scheme.")

    def _tick(self) -> None:
        self._timer = self.loop.call_later(_TICK, self._tick)
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        self._unread_for = self._unread_for + _TICK if self._unsent >= before > 0 else 0
        responding = self._unsent or (self.cycle is not None and not self.cycle.response_complete)
        self._idle_for = 0 if responding else self._idle_for + _TICK
        if self._unread_for >= self._timeout:
            self.transport.abort()  # The handler sees a disconnect, and ends the request.
        elif self._idle_for > self._timeout and self._header_bytes is not None:
            self._send_error(408, f"The headers took over {self._timeout} s. Send them again.")
        elif self._idle_for > max(self._timeout, self.timeout_keep_alive):
            # The client is silent, or is still sending the body of a rejected request.
            self.transport.close()

    def _send_error(self, status: int, message: str) -> None:
        if self.transport.is_closing():
            return
        body = error_body(RequestError(status, message))
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        self.transport.close()
