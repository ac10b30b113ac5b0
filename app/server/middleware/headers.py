"""`--h11-max-header-count`. uvicorn has no such limit of its own."""

from starlette.types import ASGIApp, Receive, Scope, Send

from ...errors import RequestError
from ..error_response import error_response


class LimitHeaders:
    def __init__(self, app: ASGIApp, max_headers: int) -> None:
        self.app = app
        self._max_headers = max_headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and len(scope["headers"]) > self._max_headers:
            message = f"The request has more than {self._max_headers} headers. Send fewer."
            app = error_response(scope, RequestError(431, message, reason="headers"))
        await app(scope, receive, send)
