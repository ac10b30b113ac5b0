"""Split a conversation into the requests that made it."""

from collections import OrderedDict

from .prompt import Conversation
from .records import BadRecord

# Each request lists all the messages before it, so memory grows with the square of this.
_MOST_TURNS = 1000
_REMEMBERED = 100_000


class Turns:
    """A log of bare `messages` shows itself only in that one record continues another."""

    def __init__(self) -> None:
        self._last_requests: OrderedDict[int, None] = OrderedDict()

    def requests_of(self, messages: Conversation) -> list[Conversation]:
        """One before each answer, and one for a question at the end that has no answer."""
        ends, digests, digest, asked = [], [], 0, False
        for end, message in enumerate(messages, 1):
            digest = hash((digest, message["role"], str(message["content"])))
            asked |= message["role"] == "user"
            last = end == len(messages)
            answered = not last and messages[end]["role"] == "assistant"
            if message["role"] != "assistant" and (last or (asked and answered)):
                ends.append(end)
                digests.append(digest)
        if not ends:
            return []
        continues = len(ends) > 1 and digests[-2] in self._last_requests
        self._last_requests[digests[-1]] = None
        if len(self._last_requests) > _REMEMBERED:
            self._last_requests.popitem(last=False)
        if continues:
            return [messages[: ends[-1]]]
        if len(ends) > _MOST_TURNS:
            raise BadRecord(f"this conversation has over {_MOST_TURNS:,} turns. Split it.")
        return [messages[:end] for end in ends]
