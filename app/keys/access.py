"""Which key each route needs, and the middleware that checks keys and holds them to limits."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Awaitable
from functools import partial

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .. import asgi
from ..config.deployment import Server
from ..errors import RequestError, UsageError
from .file import Key
from .metrics_key import MetricsKeyFile
from .quota import Quota, Share
from .ring import KeyRing

logger = logging.getLogger(__name__)


class Access:
    """The three kinds of key: the API keys in `ring`, the admin key and the metrics key."""

    def __init__(
        self,
        settings: Server,
        ring: KeyRing,
        admin_key: str | None = None,
        metrics_key: MetricsKeyFile | None = None,
    ) -> None:
        self.ring, self.admins = ring, KeyRing([] if admin_key is None else [admin_key])
        self._metrics_key, self._close_metrics = metrics_key, settings.close_metrics
        # This is decided once, so a key file that loses its last key never opens a route.
        self.needs_key = bool(ring.keys or settings.api_key_file)
        if settings.close_metrics and not self.needs_key:
            raise UsageError(
                "--close-metrics needs a key. Set DRAFTGATE_API_KEY or --api-key-file."
            )
        self.admin_routes = set() if admin_key is None else set(asgi.ADMIN_ROUTES)
        if settings.close_adapters:
            self.admin_routes |= asgi.ADAPTERS
            if admin_key is None:
                logger.warning(
                    "With --close-adapters and no admin key, nobody can load or unload an adapter. "
                    "Set DRAFTGATE_ADMIN_KEY."
                )

    async def check_scrape(self, scope: Scope) -> bool:
        """Whether a scrape may see the series by key. If it may see nothing, this raises."""
        has_key = self.needs_key and await self._has_any_key(scope)
        if self._close_metrics and not has_key:
            raise _unauthorized("API key or metrics key")
        return has_key

    async def _has_any_key(self, scope: Scope) -> bool:
        if _valid_keys(scope, self.ring) or _valid_keys(scope, self.admins):
            return True
        if self._metrics_key is not None and any(_offered_keys(scope)):
            # Prometheus reads the file for each scrape too, so the two agree after any change.
            with contextlib.suppress(UsageError):
                key = await asyncio.to_thread(self._metrics_key.read)
                return bool(_valid_keys(scope, KeyRing([key])))
        return False


class CheckKeys:
    """Answers 401 to a request without the key that it needs, and 429 to a key at its limit."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app, self._access = app, access
        # Keys of one name share a quota. A key with no name has its own, under its digest.
        self._quotas: defaultdict[str | bytes, Quota] = defaultdict(Quota)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        try:
            key = None if scope["type"] == "lifespan" else self._authenticate(scope)
        except RequestError as error:
            app, key = asgi.error_response(scope, error), None
        if key is not None and key.terms.limited:
            await self._call_within_limits(key, scope, receive, send)
        else:
            await app(scope, receive, send)

    def _authenticate(self, scope: Scope) -> Key | None:
        """Note the caller's API key in the context, and return it. None if the route needs none."""
        access, path = self._access, asgi.route_path(scope)
        if path in access.admin_routes:
            if not _valid_keys(scope, access.admins):
                raise _unauthorized("admin key")
            return None
        if not access.needs_key or path in asgi.PROBES:  # /metrics calls `check_scrape` itself.
            return None
        if not (keys := _valid_keys(scope, access.ring)):
            raise _unauthorized("API key")
        ctx, key = asgi.context_of(scope), keys[0]
        ctx.key_name, ctx.key_priority = key.name, key.terms.priority
        # The two headers can hold two valid keys, and the team then depends on both.
        ctx.key_digest = b"".join(sorted({one.digest for one in keys}))
        ctx.key_learns = all(one.terms.learn for one in keys)
        return key

    async def _call_within_limits(
        self, key: Key, scope: Scope, receive: Receive, send: Send
    ) -> None:
        ctx, path = asgi.context_of(scope), asgi.route_path(scope)
        quota = self._quotas[key.terms.name or key.digest]
        quota.follow(key.terms)
        share = scope[asgi.SHARE_KEY] = Share(quota, ctx)
        release = partial(ctx.when_done, partial(quota.release, share))

        def send_with_limits(message: Message) -> Awaitable[None]:
            # The share goes back before the client has its answer, or the client's next request
            # could find it still taken.
            if message["type"] == "http.response.start":
                if not asgi.is_stream(message):
                    release()
                message["headers"] = [*message["headers"], *quota.headers()]
            elif not message.get("more_body"):
                release()
            return send(message)

        app = self.app
        try:
            # A key at its limit must be able to cancel the background responses that hold it.
            sequences = int(asgi.takes_a_slot(scope) and not path.endswith("/cancel"))
            quota.admit(share, sequences, generates=path in asgi.PROMPT_FIELDS)
        except RequestError as error:
            app = asgi.error_response(scope, error)
        try:
            await app(scope, receive, send_with_limits)
        finally:
            release()


def _unauthorized(kind: str) -> RequestError:
    message = f"The {kind} is missing or wrong. Send it as `Authorization: Bearer KEY`."
    return RequestError(401, message, reason="key")


def _offered_keys(scope: Scope) -> list[bytes]:
    headers = Headers(scope=scope)
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [key.strip(" ").encode("latin-1") for key in offered]


def _valid_keys(scope: Scope, ring: KeyRing) -> list[Key]:
    return [key for key in map(ring.find, _offered_keys(scope)) if key is not None]
