"""`draftgate check` for a deployment that the lab is about to start here."""

from collections.abc import Mapping
from typing import Any

import drafters
from drafters.fit.check import Report
from drafters.fit.lookup import mode

from ...config import Deployment
from ...config.export import with_drafter, with_engine
from ...config.fit import check_here, refuse_misfit


def check_fit(deployment: Deployment, secrets: Mapping[str, Any]) -> Report:
    return check_here(with_engine(deployment, secrets))


def require_fit(deployment: Deployment, secrets: Mapping[str, Any]) -> None:
    if not deployment.server.skip_check:
        refuse_misfit(check_fit(deployment, secrets))


def with_method(deployment: Deployment, secrets: Mapping[str, Any]) -> Deployment:
    """Name the drafter's method. It stays None only if the checkpoint does not show it."""
    report = check_fit(deployment, secrets)
    if report.drafter == deployment.model != report.target:  # A drafter that names its target.
        deployment = deployment.model_copy(update={"model": report.target})
        deployment = with_drafter(deployment, model=report.drafter)
    drafter = deployment.drafter
    method = drafter.method or report.method or (None if drafter.model else "none")
    return with_drafter(deployment, method=method and drafters.find(method).name)


def lookup_obstacle(deployment: Deployment, secrets: Mapping[str, Any]) -> str | None:
    """Why the lookup that the deployment states is unsafe."""
    errors = check_fit(deployment, secrets).errors
    return " ".join(one.message for one in errors if one.check == "lookup") or None


def runs_lookup(deployment: Deployment, secrets: Mapping[str, Any]) -> bool:
    drafter = deployment.drafter
    if mode(drafter.lookup, drafter.fixed_tokens) == "off":
        return False
    # A lookup that is only on by default turns itself off where it is unsafe.
    stated = with_drafter(deployment, lookup="request")
    return drafter.lookup is not None or not lookup_obstacle(stated, secrets)
