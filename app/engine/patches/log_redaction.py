"""A logging filter that keeps a request's text out of the API process's log.

vLLM 0.32 to 0.36 log a failed request with its exception, which may quote the request.
"""

import logging
import traceback

from ... import request_context
from ..frontend.request_errors import explain


class _PrivateRecord(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        ctx = request_context.current.get()
        # Templates and tokenizers run in pools of threads, where the request is not known.
        pooled = str(record.threadName).startswith(("ThreadPoolExecutor", "asyncio_"))
        if not (ctx or pooled) or record.levelno < logging.INFO or hasattr(record, "request_id"):
            return True
        if not _is_literal(record.msg):
            record.msg, record.args = f"<withheld: {record.filename}, line {record.lineno}>", ()
        if record.levelno < logging.WARNING and not record.exc_info:
            return True
        error = record.exc_info[1] if record.exc_info else None
        if error is not None and explain(error).status != 500:
            return False  # The client was told, and the request's own line has the status.
        if isinstance(record.args, tuple):
            record.args = tuple(map(_withheld, record.args))
        elif record.args:
            record.args = {name: _withheld(value) for name, value in record.args.items()}
        req_id = ctx.id if ctx else "unknown"
        text = f"Request {req_id}: {_message(record)}"
        record.msg, record.args, record.exc_info = text + _where_raised(error), (), None
        record.exc_text = None
        record.request_id = req_id  # This also tells the next handler that the record is redacted.
        return True


def withhold_request_text() -> None:
    # An operator's logging configuration may send vLLM's records on to the root.
    for handler in (*logging.getLogger("vllm").handlers, *logging.getLogger().handlers):
        handler.addFilter(_PrivateRecord())


def _is_literal(message: object) -> bool:
    """Whether the message is a literal in a caller. An f-string already holds its values."""
    callers = traceback.walk_stack(None)
    return isinstance(message, str) and any(message in f.f_code.co_consts for f, _ in callers)


def _message(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except (TypeError, ValueError):  # A withheld value stands where the format has a number.
        return str(record.msg)


def _withheld(value: object) -> object:
    return value if isinstance(value, int | float | None) else "<withheld>"


def _where_raised(error: BaseException | None) -> str:
    """A traceback with each exception's type, but not its message."""
    text, seen = "", set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        frames = "".join(traceback.format_tb(error.__traceback__))
        text = f"\n{frames}{type(error).__name__}{text}"
        error = error.__cause__
    return text
