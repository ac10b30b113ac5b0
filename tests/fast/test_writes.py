import asyncio
import socket
from unittest import mock

import pytest
import uvloop

from app.server.connection import JoinedWrites


def written(*turns):
    """What reaches the socket, when each turn of the loop does these things."""
    inner = mock.Mock(spec=asyncio.Transport)
    inner.is_closing.side_effect = lambda: inner.close.called or inner.abort.called

    async def run():
        transport = JoinedWrites(inner, asyncio.get_running_loop())
        for turn in turns:
            for step in turn:
                transport.write(step) if isinstance(step, bytes) else getattr(transport, step)()
            await asyncio.sleep(0)

    asyncio.run(run())
    return [args[0] if args else name for name, args, _ in inner.mock_calls if name != "is_closing"]


def test_a_turn_is_one_write_and_none_waits_for_the_next():
    assert written([b"a", b"b"], [], [b"c"]) == [b"ab", b"c"]


def test_closing_sends_what_is_left_and_aborting_drops_it():
    assert written([b"a", b"b", "close"]) == [b"ab", "close"]
    assert written([b"a", "abort"]) == ["abort"]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("end", ["close", "abort"])
def test_on_a_real_socket_nothing_is_sent_before_the_iteration_ends(run, end):
    # More than the kernel buffers, so that closing has to wait for the reader.
    last = bytes(range(256)) * (1 << 14)

    async def exchange(ours, theirs):
        loop = asyncio.get_running_loop()
        inner, _ = await loop.create_connection(asyncio.Protocol, sock=ours)
        transport = JoinedWrites(inner, loop)
        transport.write(b"a")
        transport.write(b"b")
        with pytest.raises(BlockingIOError):
            theirs.recv(9)
        assert await loop.sock_recv(theirs, 9) == b"ab"
        transport.write(last)
        getattr(transport, end)()
        received = b""
        while piece := await loop.sock_recv(theirs, len(last)):
            received += piece
        return received

    ours, theirs = socket.socketpair()
    with theirs:
        theirs.setblocking(False)
        assert run(exchange(ours, theirs)) == (last if end == "close" else b"")
