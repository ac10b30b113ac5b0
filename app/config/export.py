"""Derive one deployment from another, and write it as a file with its secrets set apart."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from .deployment import Deployment, Drafter, Server

# The contents of a deployment file. Only what reads or writes a file should need this.
Document = dict[str, Any]

# The name of an option or of a key inside one, or a URL with a password or a signature.
_SECRET = re.compile(
    r"(?:(?:api|access|account|private)[-_]?key(?:_id)?|passw(?:or)?d|secret\w*|credentials?"
    r'|(?:["\.]|hf|auth|access|session|api|bearer|sas)[-_]?token|authorization)":'
    r'|://[^/"@]*:[^/"@]*@|[?&][\w-]*(?:sig|signature|token)=',
    re.IGNORECASE,
)


def document_of(deployment: Deployment) -> Document:
    """The result omits `engine_flags`, which `flags_as_options` can turn into options."""
    return {
        "version": 1,
        **({"preset": deployment.preset} if deployment.preset else {}),
        "model": deployment.model,
        "drafter": drafter_settings(deployment),
        "engine": json.loads(json.dumps(deployment.engine, default=str)),
        "server": deployment.server.model_dump(mode="json", exclude_unset=True),
    }


def drafter_settings(deployment: Deployment) -> dict[str, Any]:
    return deployment.drafter.model_dump(mode="json", exclude_none=True)


def standalone(deployment: Deployment) -> Deployment:
    """The deployment as it would be read back from a file of its own."""
    # A preset's settings are merged in already, but only the preset can set its variables.
    preset = deployment.preset if deployment.environment else None
    return Deployment.model_validate(document_of(deployment) | {"preset": preset})


def with_drafter(deployment: Deployment, **changes: Any) -> Deployment:
    """A change to None removes that setting."""
    settings = drafter_settings(deployment) | changes
    drafter = Drafter.model_validate({k: v for k, v in settings.items() if v is not None})
    return deployment.model_copy(update={"drafter": drafter})


def with_engine(deployment: Deployment, options: Mapping[str, Any]) -> Deployment:
    return deployment.model_copy(update={"engine": {**deployment.engine, **options}})


def without_drafter(deployment: Deployment) -> Deployment:
    # vLLM refuses this option when there is no drafter.
    engine = {k: v for k, v in deployment.engine.items() if k != "per_request_spec_decode_metrics"}
    return deployment.model_copy(update={"drafter": Drafter(method="none"), "engine": engine})


def without_learning(deployment: Deployment) -> Deployment:
    settings = deployment.server.model_dump(exclude_unset=True, exclude={"learn"})
    return deployment.model_copy(update={"server": Server.model_validate(settings)})


def secrets_among(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that hold a secret anywhere in them."""
    return {
        name: value
        for name, value in options.items()
        if not isinstance(value, bool)
        and _SECRET.search(json.dumps({name: value}, default=str).replace('\\"', '"'))
    }


def as_yaml(document: Document, comments: Sequence[str] = ()) -> str:
    """Each comment is one printable line."""
    filled = {key: value for key, value in document.items() if value}
    heading = "".join(f"# {comment}\n" for comment in comments)
    return heading + yaml.safe_dump(filled, sort_keys=False, allow_unicode=True)
