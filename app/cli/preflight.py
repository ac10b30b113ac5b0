"""What `serve` does before it starts vLLM: apply the preset's environment, and check the fit."""

import logging
import os

from drafters import releases
from drafters.fit.check import Report
from drafters.presets import OPT_INS

from ..config import Deployment
from ..config.fit import check_here, refuse_misfit
from ..config.vllm_flags import read_flags
from ..errors import DraftgateError
from ..utils import hardware
from ..utils.text import printable

logger = logging.getLogger(__name__)


def preflight(deployment: Deployment, report: Report | None = None) -> Deployment:
    """The deployment, with the method, the range of K and the backend that the fit check found.

    `report` is that check's result for this machine, if the caller already has it.
    """
    for name, value in deployment.environment.items():
        os.environ.setdefault(name, value)
    for name in deployment.opt_ins:
        logger.info("%s", OPT_INS[name])
    if deployment.server.skip_check:
        return deployment
    if (
        releases.installed_platform() == "rocm"
        and (group := hardware.closed_gpu_group()) is not None
    ):
        raise DraftgateError(
            f"This user may not open /dev/kfd, which belongs to group {group}. Join that group: "
            f"with Compose, put RENDER_GID={group} in .env; with Helm, add it to gpus.groups."
        )
    flags = read_flags(deployment.engine_flags, releases.installed_release())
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

    stated = deployment.drafter
    deployment = deployment.with_attention_backend(report.attention_backend)
    # With only a speculators checkpoint as the model, vLLM fills the drafter in from it.
    if report.lengths is None or not (
        stated.method or stated.model or "subfolder" in stated.options
    ):
        return deployment
    return deployment.fitted(report.method, report.lengths)
