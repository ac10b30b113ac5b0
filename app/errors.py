"""Errors for the operator, which `cli.main` shows, and for the client, which `server` sends."""

from typing import Literal

INTERRUPTED = 130  # The exit code after Ctrl-C.

Reason = Literal[
    "key",
    "rate_limit",
    "not_ready",
    "queue",
    "headers",
    "body",
    "bodies",
    "json",
    "n",
    "prompts",
    "timeout",
]


class DraftgateError(Exception):
    """The run failed. The message is one sentence of cause and one of cure."""

    exit_code = 1


class UsageError(DraftgateError):
    """The command line, the environment or a file is wrong."""

    exit_code = 2


class MisfitError(DraftgateError):
    """The fit check found errors. `causes` lists them, one on each line."""

    def __init__(self, causes: str) -> None:
        super().__init__(f"{causes}\nIf this check is wrong, pass --skip-check.")
        self.causes = causes


class RequestError(Exception):
    """An error for the client. A `reason` marks a refusal of our own, and labels its metric."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        reason: Reason | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.reason = reason
        self.retry_after = retry_after
