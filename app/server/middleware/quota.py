"""Hold each key to its own limits, and tell it in the headers what is left."""

from collections import defaultdict
from collections.abc import Awaitable
from functools import partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...errors import RequestError
from ...keys.quota import Quota, Share
from ..error_response import error_response
from ..scope import (
    API_KEY,
    PROBES,
    PROMPT_FIELDS,
    SHARE_KEY,
    context_of,
    is_stream,
    route_path,
    takes_a_slot,
)


class LimitKeys:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        # By name, so that an old key and its successor share one. A key with no name has its own.
        self._quotas: defaultdict[str | bytes, Quota] = defaultdict(Quota)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = scope.get(API_KEY)
        if key is None or not key.terms.limited or (path := route_path(scope)) in PROBES:
            await self.app(scope, receive, send)
            return
        ctx, quota = context_of(scope), self._quotas[key.terms.name or key.digest]
        quota.follow(key.terms)
        share = scope[SHARE_KEY] = Share(quota, ctx)
        release = partial(ctx.when_done, partial(quota.release, share))

        def send_with_limits(message: Message) -> Awaitable[None]:
            # The share goes back before the client has its answer, or the client's next request
            # could find it still taken.
            if message["type"] == "http.response.start":
                if not is_stream(message):
                    release()
                message["headers"] = [*message["headers"], *quota.headers()]
            elif not message.get("more_body"):
                release()
            return send(message)

        app = self.app
        try:
            # A key at its limit must be able to cancel the background responses that hold it.
            sequences = int(takes_a_slot(scope) and not path.endswith("/cancel"))
            quota.admit(share, sequences, generates=path in PROMPT_FIELDS)
        except RequestError as error:
            app = error_response(scope, error)
        try:
            await app(scope, receive, send_with_limits)
        finally:
            release()
