"""`draftgate swap`: ask a gateway to replace its drafter's weights, and explain a refusal."""

import json

import httpx
from pydantic import BaseModel, ConfigDict, ValidationError

from ..errors import DraftgateError
from ..utils.text import printable
from .client.endpoint import Endpoint
from .client.stream import describe_error

# The gateway may download the checkpoint before it answers.
_TIMEOUT = httpx.Timeout(3600, connect=10)
_MAX_CAUSE_CHARS = 2000
_SEE_STATUS = "Run `draftgate status` to see which checkpoint is in use."
_CHECK_URL = "Point --url at the gateway itself, not at a router or another server."


class Weights(BaseModel):
    # `--json` passes on the fields that a newer gateway adds.
    model_config = ConfigDict(extra="allow")

    model: str | None
    checkpoint: str

    def __str__(self) -> str:
        return f"{self.model}, checkpoint {self.checkpoint}" if self.model else self.checkpoint


class RunningDrafter(Weights):
    """The answer of `/admin/drafter`."""

    version: int
    method: str
    previous: Weights | None

    def lines(self) -> list[str]:
        lines = [f"Running:  {self.method} from {self}"]
        if self.previous:
            lines.append(f"Previous: {self.previous}. `draftgate swap --undo` goes back to it.")
        return lines


async def swap(gateway: Endpoint, admin_key: str, model: str | None) -> RunningDrafter:
    """With no `model`, go back to the previous weights."""
    url = f"{gateway.root}/admin/drafter"
    body = json.dumps({"undo": True} if model is None else {"model": model})
    # A proxy's password in the URL takes the Authorization header, so the key uses the other one.
    headers = {"x-api-key": admin_key, "content-type": "application/json"}
    try:
        async with gateway.client() as client:
            response = await client.put(url, content=body, headers=headers, timeout=_TIMEOUT)
    except httpx.ConnectTimeout as error:
        raise DraftgateError(f"Cannot reach {url}: it does not answer. Check --url.") from error
    except httpx.ConnectError as error:
        cause = describe_error(error)
        raise DraftgateError(f"Cannot reach {url}: {cause}. Check --url.") from error
    except httpx.HTTPError as error:
        timed_out = isinstance(error, httpx.TimeoutException)
        cause = "an hour has passed" if timed_out else describe_error(error)
        raise DraftgateError(
            f"{url} gave no answer ({cause}), but the swap may still happen. {_SEE_STATUS}"
        ) from error
    if not response.is_success:
        raise DraftgateError(_explain(response, url))
    try:
        return RunningDrafter.model_validate_json(response.content)
    except ValidationError as error:
        raise DraftgateError(f"{url} did not answer as Draftgate does. {_CHECK_URL}") from error


def _explain(response: httpx.Response, url: str) -> str:
    status, cause = response.status_code, _cause(response)
    if status == httpx.codes.UNAUTHORIZED:
        # A gateway with API keys and no admin key also answers 401, as to any unknown route.
        return (
            f"{url} refused the admin key. Give the DRAFTGATE_ADMIN_KEY that the gateway was "
            "started with, or restart it with one if it has none."
        )
    if status == httpx.codes.NOT_FOUND:
        return (
            f"There is no {url}, which a gateway has only with an admin key. "
            "Start the gateway with DRAFTGATE_ADMIN_KEY, or check --url."
        )
    if status == httpx.codes.SERVICE_UNAVAILABLE:
        return "The gateway is not ready. Try again once /ready answers 200, or read its log."
    # The gateway's own message has the cause and the cure.
    if cause and status == httpx.codes.BAD_REQUEST:
        return f"The checkpoint was refused, and the old weights keep serving. {cause}"
    if cause and status == httpx.codes.CONFLICT:
        return f"Nothing was swapped. {cause}"
    if response.is_server_error:
        detail = f": {cause.rstrip('. ')}" if cause else ""
        return f"{url} failed (HTTP {status}{detail}). Read the gateway's log. {_SEE_STATUS}"
    return f"{url} answered HTTP {status}. {cause or _CHECK_URL}"


def _cause(response: httpx.Response) -> str:
    """The message of an error in OpenAI's shape, or else nothing."""
    try:
        return printable(str(response.json()["error"]["message"])[:_MAX_CAUSE_CHARS]).strip()
    except (ValueError, LookupError, TypeError):
        return ""
