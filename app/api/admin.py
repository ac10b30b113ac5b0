"""`/admin/speculation`: see why K is what it is, and pin it."""

import json
import logging
from typing import Any, Protocol

from fastapi import FastAPI, Request

from ..errors import RequestError
from .scope import ADMIN

logger = logging.getLogger(__name__)

_FIELD = "num_speculative_tokens"
_SCHEMA = {
    "type": "object",
    "properties": {_FIELD: {"anyOf": [{"type": "integer", "minimum": 0}, {"const": "auto"}]}},
    "required": [_FIELD],
    "additionalProperties": False,
}
_BODY = {"requestBody": {"required": True, "content": {"application/json": {"schema": _SCHEMA}}}}


class Speculation(Protocol):
    async def describe(self) -> dict[str, Any]: ...
    async def pin(self, tokens: int | None) -> None: ...


def attach_admin(app: FastAPI, speculation: Speculation) -> None:
    @app.get(ADMIN)
    async def show_speculation() -> dict[str, Any]:
        """What has been learnt, and why K was chosen. It takes the admin key."""
        return await speculation.describe()

    @app.put(ADMIN, openapi_extra=_BODY)
    async def set_speculation(request: Request) -> dict[str, Any]:
        """Pin K, or return to `auto`, until the next restart. It takes the admin key."""
        tokens = _read_tokens(await request.body())
        await speculation.pin(tokens)
        logger.info("The admin route set K to %s.", "auto" if tokens is None else tokens)
        return await speculation.describe()


def _read_tokens(body: bytes) -> int | None:
    """Whatever the content type, so that a plain `curl -d` works."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if isinstance(fields, dict) and fields.keys() == {_FIELD}:
        value = fields[_FIELD]
        if isinstance(value, str) and value.strip().lower() == "auto":
            return None
        if type(value) is int and value >= 0:
            return value
    raise RequestError(
        400,
        f'The body does not give K. Send {{"{_FIELD}": N}}, where N is "auto" or a whole number '
        "from 0, and nothing else.",
        _FIELD,
    )
