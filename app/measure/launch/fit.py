"""`draftgate check` for a deployment that is about to be started on this machine."""

from collections.abc import Mapping

import drafters
from drafters.fit.check import Report
from drafters.fit.lookup import mode

from ...config import Deployment
from ...config.export import with_drafter, with_engine, without_learning
from ...config.fit import check_here, refuse_misfit


def check_fit(deployment: Deployment, secrets: Mapping[str, object]) -> Report:
    # A child never learns, so the rules and the memory of --learn do not apply to it.
    return check_here(with_engine(without_learning(deployment), secrets))


def require_fit(deployment: Deployment, secrets: Mapping[str, object]) -> None:
    if not deployment.server.skip_check:
        refuse_misfit(check_fit(deployment, secrets))


def with_method(deployment: Deployment, secrets: Mapping[str, object]) -> Deployment:
    """Name the drafter's method. It stays None only if the checkpoint does not show it."""
    report = check_fit(deployment, secrets)
    if report.drafter == deployment.model != report.target:  # A drafter that names its target.
        deployment = deployment.model_copy(update={"model": report.target})
        deployment = with_drafter(deployment, model=report.drafter)
    drafter = deployment.drafter
    method = drafter.method or report.method or (None if drafter.model else "none")
    return with_drafter(deployment, method=method and drafters.find(method).name)


def lookup_obstacle(deployment: Deployment, secrets: Mapping[str, object]) -> str | None:
    """Why the lookup that the deployment asks for is unsafe, or None if it is safe."""
    errors = check_fit(deployment, secrets).errors
    return " ".join(one.message for one in errors if one.check == "lookup") or None


def runs_lookup(deployment: Deployment, secrets: Mapping[str, object]) -> bool:
    drafter = deployment.drafter
    if mode(drafter.lookup, drafter.fixed_tokens) == "off":
        return False
    # A lookup that is only on by default turns itself off where it is unsafe.
    explicit = with_drafter(deployment, lookup="request")
    return drafter.lookup is not None or not lookup_obstacle(explicit, secrets)
