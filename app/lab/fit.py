"""`draftgate check` for a deployment that the lab is about to start here."""

from collections.abc import Mapping
from typing import Any

from app.config import Deployment
from app.config.document import Document
from app.config.plan import check_here
from drafters.fit.check import Report


def check_document(document: Document, secrets: Mapping[str, Any]) -> Report:
    deployment = Deployment.model_validate(document | {"engine": document["engine"] | secrets})
    return check_here(deployment)
