"""For `check`: all that `serve` does on this machine before it takes the port or loads weights."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from drafters.fit.check import Finding, Report
from drafters.releases import installed_platform, installed_release

from ..config import Deployment
from ..config.keys import read_admin_key
from ..config.vllm_flags import engine_options
from ..errors import DraftgateError, MisfitError
from ..keys.file import read_key_file
from ..patching.installation import has_device
from ..utils.text import printable
from .preflight import preflight

logger = logging.getLogger(__name__)

_NAME = "start"
_ELSEWHERE = "If this is for another machine, give --platform or --vllm-version."


def dry_start(deployment: Deployment, report: Report, platform: str | None) -> Finding:
    """`report` is the fit check for `platform`, where None means any hardware.

    vLLM only parses the options if a checkpoint is unread, or if its code could be run.
    """
    trusted = engine_options(deployment, installed_release()).get("trust_remote_code", False)
    builds_config = report.read and str(trusted).lower() == "false"
    # A check for any hardware leaves out the rules for this machine's, which `serve` applies.
    for_here = report if platform == installed_platform() else None
    fallback = None
    logger.info("Loading vLLM, to see whether it takes these settings.")
    try:
        with _quiet():
            if not has_device():
                return Finding("not checked", _NAME, "The vLLM here finds no device to run on.")
            from ..engine.config.arguments import make_parser, parse_arguments
            from ..server.server import prepare

            key_file = read_key_file(deployment.server.api_key_file)
            admin_key = read_admin_key(os.environ)
            deployment = preflight(deployment, for_here)
            if builds_config:
                fallback = prepare(deployment, key_file, admin_key)
            else:
                parse_arguments(deployment, make_parser())
    except DraftgateError as error:
        cause = error.causes if isinstance(error, MisfitError) else str(error)
        return Finding("error", _NAME, f"{printable(cause).strip()} {_ELSEWHERE}")
    if fallback:
        return Finding("warning", _NAME, f"The gateway would start twice. {fallback}")
    if builds_config:
        return Finding("ok", _NAME, "The vLLM here takes these settings.")
    reason = "that could run a checkpoint's code" if report.read else "a checkpoint is unread"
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
