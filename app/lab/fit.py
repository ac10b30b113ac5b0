"""`draftgate check` for a deployment that the lab is about to start here."""

import os
from collections.abc import Mapping
from typing import Any

from app.config import Deployment
from app.config.document import Document
from app.config.plan import plan_of
from drafters import releases
from drafters.fit.check import Report, check


def check_document(document: Document, secrets: Mapping[str, Any]) -> Report:
    deployment = Deployment.model_validate(document | {"engine": document["engine"] | secrets})
    release = releases.nearest_release(releases.installed_version() or "")
    return check(plan_of(deployment, os.environ, releases.installed_platform(), release))
