"""Keep a request's text out of vLLM's log.

vLLM logs a failed request with its exception, and an exception quotes whatever it stumbled on.
"""

import logging
import traceback
from typing import Any

from app import exchange
from app.engine.request_errors import explain


class _PrivateRecord(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        asking = exchange.current.get()
        if asking is None or record.levelno < logging.WARNING:
            return True
        error = record.exc_info[1] if record.exc_info else None
        if error is not None and explain(error).status != 500:
            return False  # The client was told, and the request's own line has the status.
        if isinstance(record.args, tuple):
            record.args = tuple(map(_withheld, record.args))
        text = f"Request {asking.id}: {record.getMessage()}"
        record.msg, record.args, record.exc_info = text + where_raised(error), (), None
        return True


def withhold_request_text() -> None:
    for handler in logging.getLogger("vllm").handlers:
        handler.addFilter(_PrivateRecord())


def _withheld(value: Any) -> Any:
    return value if isinstance(value, int | float | None) else "<withheld>"


def where_raised(error: BaseException | None) -> str:
    """A traceback without the exceptions' own words."""
    text, seen = "", set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        frames = "".join(traceback.format_tb(error.__traceback__))
        text = f"\n{frames}{type(error).__name__}{text}"
        error = error.__cause__
    return text
