"""Choose the requests to capture: as many as the trainer asks for, of those that allow it."""

from ..request_context import RequestContext, team_of
from ..speculation.lookup.request_args import Capture
from .messages import PROMPT_TOKENS


class Selection:
    def __init__(self) -> None:
        # Each report of the trainer sets this anew.
        self.wanted = 0

    def choose(self, ctx: RequestContext, prompt_length: int) -> Capture | None:
        if not (self.wanted and ctx.may_record and ctx.key_learns):
            return None
        self.wanted -= 1
        # Computing a long prompt again would delay its answer, so its uncached end must do.
        return Capture(1 + hash(team_of(ctx)) % 2**31, prompt_length <= PROMPT_TOKENS)
