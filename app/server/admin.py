"""The admin routes: see why K is what it is and pin it, and swap the drafter's weights."""

import json
import logging
from typing import Annotated, Any, Literal, Protocol

from fastapi import FastAPI, Request
from pydantic import BaseModel, BeforeValidator, NonNegativeInt, StringConstraints, TypeAdapter

from ..asgi import ADMIN, ADMIN_DRAFTER
from ..errors import RequestError

logger = logging.getLogger(__name__)

_FIELD = "num_speculative_tokens"


class PinRequest(BaseModel, extra="forbid", strict=True):
    num_speculative_tokens: Annotated[
        NonNegativeInt | Literal["auto"],
        BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value),
    ]


class SwapRequest(BaseModel, extra="forbid", strict=True):
    model: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096)]


class UndoRequest(BaseModel, extra="forbid", strict=True):
    undo: Literal[True]


_SWAP_OR_UNDO: TypeAdapter[SwapRequest | UndoRequest] = TypeAdapter(SwapRequest | UndoRequest)


class Speculation(Protocol):
    async def describe(self) -> dict[str, Any]: ...
    async def pin(self, tokens: int | None) -> None: ...


class Drafter(Protocol):
    def describe(self) -> dict[str, Any]: ...
    async def set_by_operator(self, name: str | None) -> None: ...


def attach_admin(app: FastAPI, speculation: Speculation, drafter: Drafter) -> None:
    @app.get(ADMIN)
    async def show_speculation() -> dict[str, Any]:
        """Show what the policy has measured, and why it chose K. This needs the admin key."""
        return await speculation.describe()

    @app.put(ADMIN, openapi_extra=_body(PinRequest.model_json_schema()))
    async def set_speculation(request: Request) -> dict[str, Any]:
        """Pin K, or return to `auto`, until the next restart. This needs the admin key."""
        tokens = _read_tokens(await request.body())
        await speculation.pin(tokens)
        logger.info("The admin route set K to %s.", "auto" if tokens is None else tokens)
        return await speculation.describe()

    @app.get(ADMIN_DRAFTER)
    async def show_drafter() -> dict[str, Any]:
        """Show the drafter's checkpoint, and the one before it. This needs the admin key."""
        return drafter.describe()

    bodies = {"oneOf": [one.model_json_schema() for one in (SwapRequest, UndoRequest)]}

    @app.put(ADMIN_DRAFTER, openapi_extra=_body(bodies))
    async def swap_drafter(request: Request) -> dict[str, Any]:
        """Replace the drafter's weights between two steps, or go back. This needs the admin key."""
        await drafter.set_by_operator(_read_checkpoint(await request.body()))
        return drafter.describe()


def _body(schema: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _read_checkpoint(body: bytes) -> str | None:
    """The checkpoint's name, or None for an undo."""
    try:
        request = _SWAP_OR_UNDO.validate_json(body)
    except ValueError:
        message = 'The body is not a valid swap. Send only {"model": CHECKPOINT} or {"undo": true}.'
        raise RequestError(400, message, "model") from None
    return request.model if isinstance(request, SwapRequest) else None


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
