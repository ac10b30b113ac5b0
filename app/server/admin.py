"""`/admin/speculation`: see why K is what it is, and pin it."""

import json
import logging
from typing import Annotated, Any, Literal, Protocol

from fastapi import FastAPI, Request
from pydantic import BaseModel, BeforeValidator, NonNegativeInt

from ..asgi import ADMIN
from ..errors import RequestError

logger = logging.getLogger(__name__)

_FIELD = "num_speculative_tokens"


class PinRequest(BaseModel, extra="forbid", strict=True):
    num_speculative_tokens: Annotated[
        NonNegativeInt | Literal["auto"],
        BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value),
    ]


class Speculation(Protocol):
    async def describe(self) -> dict[str, Any]: ...
    async def pin(self, tokens: int | None) -> None: ...


def attach_admin(app: FastAPI, speculation: Speculation) -> None:
    content = {"application/json": {"schema": PinRequest.model_json_schema()}}

    @app.get(ADMIN)
    async def show_speculation() -> dict[str, Any]:
        """Show what the policy has measured, and why it chose K. This needs the admin key."""
        return await speculation.describe()

    @app.put(ADMIN, openapi_extra={"requestBody": {"required": True, "content": content}})
    async def set_speculation(request: Request) -> dict[str, Any]:
        """Pin K, or return to `auto`, until the next restart. This needs the admin key."""
        tokens = _read_tokens(await request.body())
        await speculation.pin(tokens)
        logger.info("The admin route set K to %s.", "auto" if tokens is None else tokens)
        return await speculation.describe()


def _read_tokens(body: bytes) -> int | None:
    """K, or None for `auto`. The content type is ignored, so that a plain `curl -d` works."""
    try:
        tokens = PinRequest.model_validate(json.loads(body)).num_speculative_tokens
    except (ValueError, RecursionError):
        raise RequestError(
            400,
            f'The body is not a valid setting of K. Send only {{"{_FIELD}": N}}, where N is '
            '"auto", 0 or a positive whole number.',
            _FIELD,
        ) from None
    return None if tokens == "auto" else tokens
