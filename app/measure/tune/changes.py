"""How a recommendation differs from the user's own deployment, and what that would turn off."""

import json
from collections.abc import Iterator

from ...config import Deployment
from ...config.export import document_of
from .results import Candidate, K

_LOSSES = {
    "auto": "`auto`, so K would no longer follow the load",
    "lookup": "the lookup",
    "prediction": "Predicted Outputs, so a client's `prediction` would be ignored",
    "estimate": "the speed-up estimate of `status` and the dashboard",
}


def diff(own: Deployment, new: Deployment) -> Iterator[str]:
    """The lines of a diff between their settings, as in `- drafter.method: ngram`."""
    old_document, new_document = document_of(own), document_of(new)
    for section in ("drafter", "engine"):
        old, changed = old_document[section], new_document[section]
        for key in (key for key in old | changed if old.get(key) != changed.get(key)):
            for sign, values in (("-", old), ("+", changed)):
                if (value := values.get(key)) is not None:
                    text = value if isinstance(value, str) else json.dumps(value)
                    yield f"{sign} {section}.{key}: {text}"


def lost_features(own: Candidate | None, winner: Candidate | None, k: K) -> list[str]:
    """None stands for the baseline."""
    if own is None:
        return []
    loses_auto = own.tokens == ["auto"] and k != "auto"
    loses_lookup = own.looks_up and not (winner and winner.looks_up)
    is_lost = {"auto": loses_auto, "lookup": loses_lookup}
    is_lost |= {"prediction": loses_lookup, "estimate": loses_auto}
    return [name for name, lost in is_lost.items() if lost]


def describe_loss(lost: list[str]) -> str:
    return f"it turns off {'; '.join(_LOSSES[name] for name in lost)}."
