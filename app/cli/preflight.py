"""The steps of `serve` before it starts vLLM, and the dry run of a start that `check` makes."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from drafters.fit.check import Finding, Report
from drafters.presets import OPT_INS, presets
from drafters.releases import installed_platform, installed_release

from ..config import Deployment
from ..config.fit import check_here, refuse_misfit
from ..config.flags import engine_options, read_flags
from ..config.keys import read_admin_key
from ..errors import DraftgateError, MisfitError
from ..keys.file import read_key_file
from ..patching.installation import has_device
from ..utils import hardware
from ..utils.text import printable

logger = logging.getLogger(__name__)


def preflight(deployment: Deployment, report: Report | None = None) -> Deployment:
    """Set the preset's variables, check the fit, and add what the check found to the deployment.

    `report` is the check's result for this machine, if the caller already has it.
    """
    for name, value in deployment.environment.items():
        os.environ.setdefault(name, value)
    for name in presets()[deployment.preset].opt_in if deployment.preset else ():
        logger.info("%s", OPT_INS[name])
    if deployment.server.skip_check:
        return deployment
    if installed_platform() == "rocm" and (group := hardware.closed_gpu_group()) is not None:
        raise DraftgateError(
            f"This user may not open /dev/kfd, which belongs to group {group}. Join that group: "
            f"with Compose, put RENDER_GID={group} in .env; with Helm, add it to gpus.groups."
        )
    flags = read_flags(deployment.engine_flags, installed_release())
    if deployment.model is None and (unknown := [f for f in flags if f.values and not f.row]):
        logger.warning(
            "not checked: Draftgate does not know %s, so it cannot tell which word is the model. "
            "Put the model first.",
            unknown[0].spelling,
        )
        return deployment

    report = report or check_here(deployment)
    for finding in report.findings:
        if finding.level in ("warning", "not checked"):
            logger.warning("%s: %s", finding.level, printable(finding.message))
    refuse_misfit(report)

    found: dict[str, object] = {"attention_backend": report.attention_backend}
    found["cache_share"] = report.memory.cache_share if report.memory else None
    drafter = deployment.drafter
    # If a `speculators` checkpoint is served as the model, vLLM fills the drafter in from it.
    if report.lengths and (drafter.method or drafter.model or "subfolder" in drafter.options):
        found["drafter"] = drafter.model_copy(update={"method": report.method})
        found["lengths"] = report.lengths
    return deployment.model_copy(update=found)


def dry_start(deployment: Deployment, report: Report) -> Finding:
    """Do all that `serve` does on this machine before it takes the port or loads weights.

    Building vLLM's config is left out if a checkpoint is unreadable, or if it could run its code.
    """
    trusted = engine_options(deployment, installed_release()).get("trust_remote_code", False)
    builds_config = report.read and str(trusted).lower() == "false"
    fallback = None
    logger.info("Loading vLLM, to see whether it accepts these settings.")
    try:
        with _quiet():
            if not has_device():
                return Finding(
                    "not checked", "start", "The installed vLLM finds no device to run on."
                )
            from ..engine.config.arguments import make_parser, parse_arguments
            from ..server.server import prepare

            key_file = read_key_file(deployment.server.api_key_file)
            admin_key = read_admin_key(os.environ)
            deployment = preflight(deployment, report)
            if builds_config:
                fallback = prepare(deployment, key_file, admin_key)
            else:
                parse_arguments(deployment, make_parser())
    except DraftgateError as error:
        cause = error.causes if isinstance(error, MisfitError) else str(error)
        hint = "If this is for another machine, give --platform or --vllm-version."
        return Finding("error", "start", f"{printable(cause).strip()} {hint}")
    if fallback:
        return Finding("warning", "start", f"The gateway would start twice. {fallback}")
    if builds_config:
        return Finding("ok", "start", "The installed vLLM accepts these settings.")
    reason = "that could run a checkpoint's code" if report.read else "a checkpoint is unreadable"
    message = f"vLLM has parsed the options, but not built its config, because {reason}."
    return Finding("not checked", "start", message)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Keep stdout for the report, and hide the warnings that the report already has."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(logging.NOTSET)
