"""A deployment as the contents of a file, with its secrets set apart."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from .deployment import Deployment

Document = dict[str, Any]

# The name of an option or of a key inside one, or a URL with a password or a signature.
_SECRET = re.compile(
    r"(?:(?:api|access|account|private)[-_]?key(?:_id)?|passw(?:or)?d|secret\w*|credentials?"
    r'|(?:["\.]|hf|auth|access|session|api|bearer|sas)[-_]?token|authorization)":'
    r'|://[^/"@]*:[^/"@]*@|[?&][\w-]*(?:sig|signature|token)=',
    re.IGNORECASE,
)


def document_of(deployment: Deployment) -> Document:
    """Without `engine_flags`, which only vLLM can turn into options."""
    return {
        "version": 1,
        # Its settings are all spelt out here, but only the preset can set its variables.
        **({"preset": deployment.preset} if deployment.environment else {}),
        "model": deployment.model,
        "drafter": deployment.drafter.model_dump(mode="json", exclude_none=True),
        "engine": json.loads(json.dumps(deployment.engine, default=str)),
        "server": deployment.server.model_dump(mode="json", exclude_unset=True),
    }


def without_drafter(document: Document) -> Document:
    # vLLM refuses this option when there is no drafter.
    engine = {k: v for k, v in document["engine"].items() if k != "per_request_spec_decode_metrics"}
    return document | {"drafter": {"method": "none"}, "engine": engine}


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
