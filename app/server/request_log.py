"""One log line for each request. Its only client text is a request id and an adapter's name."""

import json
import math
import re
from collections.abc import Collection
from datetime import UTC, datetime
from http import HTTPMethod
from typing import Any

from starlette.types import Scope

from ..metrics.counts import ratio
from ..request_context import RequestContext

# Behind a local proxy, uvicorn copies the address from X-Forwarded-For without validating it.
_ADDRESS = re.compile(r"[0-9a-fA-F.:]{2,45}")
# Any other value is quoted in a text line, so that it cannot pass for another field or line.
_PLAIN = re.compile(r"[\w.:/+=@{}-]+")


class RequestLog:
    def __init__(
        self, log_format: str | None, model: str, unlogged_routes: Collection[str] = ()
    ) -> None:
        """With no format, nothing is written."""
        self._format = log_format
        self._model = model
        self._unlogged = unlogged_routes

    def write(
        self, scope: Scope, ctx: RequestContext, route: str, status: int, seconds: float
    ) -> None:
        if self._format is None or route in self._unlogged:
            return
        address = (scope.get("client") or [""])[0]
        fields = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": ctx.id,
            "client": address if _ADDRESS.fullmatch(address) else None,
            "key_name": ctx.key_name,
            "method": scope["method"] if scope["method"] in HTTPMethod.__members__ else "other",
            "route": route,
            "status": status,
            "refusal": ctx.error and ctx.error.reason,
            "duration_ms": round(1000 * seconds, 1),
            **_usage(ctx, self._model),
        }
        if self._format == "json":
            line = json.dumps(fields)
        else:
            line = " ".join(f"{k}={_quoted(v)}" for k, v in fields.items() if v is not None)
        print(line)  # stdout goes through `utils.log_queue`, so this never blocks or raises.


def _quoted(value: object) -> object:
    return json.dumps(value) if isinstance(value, str) and not _PLAIN.fullmatch(value) else value


def _usage(ctx: RequestContext, model: str) -> dict[str, Any]:
    if (usage := ctx.usage) is None:
        return {}
    first = usage.first_token_at
    return {
        "model": ctx.adapter[:256] if ctx.adapter else model,
        "priority": ctx.priority,
        "first_token_ms": first and round(1000 * (first - ctx.started_at), 1),
        "prompt_tokens": usage.prompt_tokens,
        "output_tokens": usage.output_tokens,
        "tokens_per_step": _rounded(ratio(usage.decode_tokens, usage.decode_steps)),
        "acceptance_rate": _rounded(ratio(usage.accepted_tokens, usage.verified_tokens)),
    }


def _rounded(value: float) -> float | None:
    return None if math.isnan(value) else round(value, 3)
