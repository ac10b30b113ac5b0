"""`--h11-max-header-count`. uvicorn has no such limit of its own."""

from starlette.types import ASGIApp, Receive, Scope, Send

from ...errors import RequestError
from ..error_response import refusal


class LimitHeaders:
    def __init__(self, app: ASGIApp, most: int) -> None:
        self.app = app
        self._most = most

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self.app
        if scope["type"] == "http" and len(scope["headers"]) > self._most:
            message = f"The request has more than {self._most} headers. Send fewer."
            answer = refusal(scope, RequestError(431, message, reason="headers"))
        await answer(scope, receive, send)
