"""Settings from one source, each remembering where it was written."""

import json
from dataclasses import dataclass, field
from typing import Any

import drafters

from ...errors import UsageError
from ..deployment import Server
from ..dotted import merge, nest

Key = tuple[str, ...]

METHOD = ("drafter", "method")
PRESET = ("preset",)
WHOLE_DRAFTER = ("drafter",)
LOOKUP = ("drafter", "lookup")
LOOKUP_WIDTH = ("drafter", "max_lookup_tokens")
_OF_ANY_METHOD = (LOOKUP, LOOKUP_WIDTH)

# The options that Draftgate reads itself, and their place in a deployment.
OWN_OPTIONS: dict[str, Key] = {
    "model": ("model",),
    "preset": PRESET,
    "spec_method": METHOD,
    "spec_model": ("drafter", "model"),
    "spec_tokens": ("drafter", "num_speculative_tokens"),
    "max_spec_tokens": ("drafter", "max_speculative_tokens"),
    "spec_lookup": LOOKUP,
    "max_lookup_tokens": LOOKUP_WIDTH,
    "speculative_config": WHOLE_DRAFTER,
    **{name: ("server", name) for name in Server.model_fields},
}


def option_name(spelling: object) -> str:
    """`Max-Model-Len` is `max_model_len`. What follows a dot is a JSON key, and is kept."""
    name, dot, rest = str(spelling).strip().lstrip("-").partition(".")
    return name.lower().replace("-", "_") + dot + rest


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str


@dataclass
class Layer:
    settings: dict[Key, Setting] = field(default_factory=dict)
    # As in vLLM, a speculative config replaces an earlier one and does not add to it.
    replaces_drafter: bool = False

    def set(self, key: Key, value: Any, origin: str) -> None:
        if value is None:
            return
        earlier = self.settings.get(key)
        if earlier is not None and earlier.value != value:
            raise UsageError(
                f"{origin}: {'.'.join(key)} is already set by {earlier.origin}. "
                "Keep one of the two."
            )
        self.settings[key] = Setting(value, origin)

    def set_option(self, name: str, value: Any, origin: str) -> None:
        """Set what `vllm serve` would call `--name`."""
        head, _, rest = name.partition(".")
        if head != "speculative_config":
            self.set(OWN_OPTIONS.get(name, ("engine", name)), value, origin)
            return
        self.replaces_drafter = True
        if rest:
            self._set_dotted(rest, value, origin)
            return
        for key, item in _speculative_config(value, origin).items():
            self.set(("drafter", option_name(key)), item, origin)

    def _set_dotted(self, path: str, value: Any, origin: str) -> None:
        """vLLM's `--speculative-config.key value`."""
        ((name, value),) = nest(path, value).items()
        key = ("drafter", option_name(name))
        earlier = self.settings.get(key)
        if earlier is None or "." not in path:
            self.set(key, value, origin)
        elif isinstance(earlier.value, dict):
            self.settings[key] = Setting(merge(earlier.value, value), earlier.origin)
        else:
            raise UsageError(f"{origin}: {name} already has a plain value. Keep one of the two.")

    def over(self, lower: "Layer") -> "Layer":
        """Both layers together, this one winning."""
        kept = lower.settings
        # One method's checkpoint, K and options mean nothing to another.
        if self.replaces_drafter or _methods_differ(self, lower):
            kept = {k: v for k, v in kept.items() if k[0] != "drafter" or k in _OF_ANY_METHOD}
        if self._removes_drafter():
            kept = {key: setting for key, setting in kept.items() if key not in _OF_ANY_METHOD}
        return Layer({**kept, **self.settings})

    def _removes_drafter(self) -> bool:
        if METHOD in self.settings:
            return drafters.find(str(self.settings[METHOD].value)).name == "none"
        return self.replaces_drafter and ("drafter", "model") not in self.settings


def _methods_differ(*layers: Layer) -> bool:
    stated = (layer.settings[METHOD].value for layer in layers if METHOD in layer.settings)
    return len({drafters.find(str(method)) for method in stated}) > 1


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _speculative_config(value: Any, origin: str) -> dict[str, Any]:
    example = """Write it like '{"method": "ngram", "num_speculative_tokens": 4}'."""
    if value in (None, "", "None"):  # vLLM's spellings of "not set".
        return {}
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise UsageError(f"{origin}: this is not valid JSON ({error}). {example}") from error
    if not isinstance(value, dict | None):
        raise UsageError(f"{origin}: a speculative config is a JSON object. {example}")
    return value or {}
