import asyncio
from unittest import mock

from app.api.writes import JoinedWrites


def written(*turns):
    """What reaches the socket, when each turn of the loop does these things."""
    socket = mock.Mock(spec=asyncio.Transport)
    socket.is_closing.side_effect = lambda: socket.close.called or socket.abort.called

    async def run():
        transport = JoinedWrites(socket, asyncio.get_running_loop())
        for turn in turns:
            for step in turn:
                transport.write(step) if isinstance(step, bytes) else getattr(transport, step)()
            await asyncio.sleep(0)

    asyncio.run(run())
    return [
        args[0] if args else name for name, args, _ in socket.mock_calls if name != "is_closing"
    ]


def test_a_turn_is_one_write_and_none_waits_for_the_next():
    assert written([b"a", b"b"], [], [b"c"]) == [b"ab", b"c"]


def test_closing_sends_what_is_left_and_aborting_drops_it():
    assert written([b"a", b"b", "close"]) == [b"ab", "close"]
    assert written([b"a", "abort"]) == ["abort"]
