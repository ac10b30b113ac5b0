"""`draftgate check` for a deployment that the lab is about to start here."""

from collections.abc import Mapping
from typing import Any

from drafters.fit.check import Report
from drafters.fit.lookup import mode

from ...config import Deployment
from ...config.deployment import Drafter
from ...config.export import Document
from ...config.fit import check_here


def check_document(document: Document, secrets: Mapping[str, Any]) -> Report:
    deployment = Deployment.model_validate(document | {"engine": document["engine"] | secrets})
    return check_here(deployment)


def lookup_obstacle(document: Document, secrets: Mapping[str, Any]) -> str | None:
    """Why the lookup that the document states is unsafe."""
    errors = check_document(document, secrets).errors
    return " ".join(one.message for one in errors if one.check == "lookup") or None


def runs_lookup(document: Document, secrets: Mapping[str, Any]) -> bool:
    drafter = document["drafter"]
    if mode(drafter.get("lookup"), Drafter.model_validate(drafter).fixed_tokens) == "off":
        return False
    # One that was not stated gives way where it is unsafe.
    stated = document | {"drafter": drafter | {"lookup": "request"}}
    return "lookup" in drafter or not lookup_obstacle(stated, secrets)
