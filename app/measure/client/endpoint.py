"""The address and key of an OpenAI-compatible server, and the clients that talk to it."""

import httpx

from ...errors import DraftgateError, UsageError
from .counters import Counters, parse_counters
from .stream import describe_error, describe_refusal


class Endpoint:
    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        timeout: float = 600,
        *,
        flags: tuple[str, str] = ("--url", "--api-key"),
        direct: bool = False,
    ) -> None:
        """`url` may be the server's root, its `/v1`, or a completions route.

        Errors name `flags` as the source of the URL and the key. `direct` bypasses any proxy.
        """
        self._url_flag, self._key_flag = flags
        self._direct = direct
        try:
            parsed = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
            raise UsageError(
                f"{self._url_flag} is not an HTTP address. Write it like http://127.0.0.1:8000."
            )
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise UsageError("The API key holds a character that a header cannot. Copy it again.")

        path = parsed.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        path = path or "/v1"
        # A password in the URL is sent, but stays out of messages and results.
        self._auth = (parsed.username, parsed.password) if parsed.userinfo else None
        self._base = httpx.URL(scheme=parsed.scheme, netloc=parsed.netloc, path=path)
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout = timeout
        self._tls = httpx.create_ssl_context()  # It is slow to make, so the clients share one.

    @property
    def url(self) -> str:
        return str(self._base)

    @property
    def root(self) -> str:
        """The URL under which the probes and the metrics are."""
        return self.url.removesuffix("/v1")

    def client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            auth=self._auth,
            headers=self._headers,
            timeout=self._timeout,
            verify=self._tls,
            trust_env=not self._direct,
        )

    async def find_model(self, model: str | None) -> str:
        """Check that the server answers. Return `model`, or else the first one that it serves."""
        response = await self._get_models()
        if response.status_code == httpx.codes.NOT_FOUND and not self.url.endswith("/v1"):
            self._base = httpx.URL(f"{self.url}/v1")  # The path was a proxy's prefix.
            response = await self._get_models()
        if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise DraftgateError(
                f"{self.url} refused the request ({describe_refusal(response)}). "
                f"Give its key with {self._key_flag} or DRAFTGATE_API_KEY."
            )
        try:
            return model or str(response.json()["data"][0]["id"])
        except (ValueError, LookupError, TypeError) as error:
            raise DraftgateError(
                f"{self.url}/models lists no model (HTTP {response.status_code}). "
                f"Check {self._url_flag}, or name the model with --model."
            ) from error

    async def counters(self) -> Counters | None:
        try:
            async with self.client() as client:
                response = await client.get(f"{self.root}/metrics")
            return parse_counters(response.raise_for_status().text)
        except (httpx.HTTPError, ValueError):
            return None

    async def _get_models(self) -> httpx.Response:
        try:
            async with self.client() as client:
                return await client.get(f"{self.url}/models")
        except httpx.HTTPError as error:
            raise DraftgateError(
                f"Cannot reach {self.url}: {describe_error(error)}. "
                f"Start the server, wait until it is ready, and check {self._url_flag}."
            ) from error
