"""For `check`: all that `serve` does on this machine before it takes the port or loads weights."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from drafters.fit.check import Finding

from ..config import Deployment
from ..config.fit import trusts_remote_code
from ..config.keys import read_admin_key, read_keys
from ..engine.installation import has_device
from ..errors import DraftgateError
from ..utils.text import printable
from .preflight import preflight

logger = logging.getLogger(__name__)

_NAME = "start"
_ELSEWHERE = "If this is for another machine, give --platform or --vllm-version."


def dry_start(deployment: Deployment, readable: bool) -> Finding:
    """Without readable checkpoints that have no code to run, vLLM only parses the options."""
    whole = readable and not trusts_remote_code(deployment)
    logger.info("Loading vLLM, to see whether it takes these settings.")
    try:
        with _quiet():
            if not has_device():
                return Finding("not checked", _NAME, "The vLLM here finds no device to run on.")
            from ..api.server import prepare
            from ..engine.config.arguments import make_parser, parse_arguments

            keys, admin_key = read_keys(deployment.server.api_key_file), read_admin_key(os.environ)
            deployment = preflight(deployment)
            if whole:
                prepare(deployment, keys, admin_key)
            else:
                parse_arguments(deployment, make_parser())
    except DraftgateError as error:
        cause = str(error).removesuffix("If this check is wrong, pass --skip-check.")
        return Finding("error", _NAME, f"{printable(cause).strip()} {_ELSEWHERE}")
    if whole:
        return Finding("ok", _NAME, "The vLLM here takes these settings.")
    reason = "that could run a checkpoint's code" if readable else "a checkpoint is unread"
    message = f"vLLM has parsed the options, but not built its config, because {reason}."
    return Finding("not checked", _NAME, message)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Standard output is the report's, and the check has already given the warnings."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(logging.NOTSET)
