"""The settings of each source form a layer, and each setting remembers where it was written.

This module builds the layers of a preset and of the environment. `file` and `flags` build the rest.
"""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import drafters
from drafters.base import fold
from drafters.presets import presets

from ..errors import UsageError
from ..utils.text import suggest
from .deployment import Server

logger = logging.getLogger(__name__)

Key = tuple[str, ...]

METHOD = ("drafter", "method")
PRESET = ("preset",)
_K = ("drafter", "num_speculative_tokens")
# These settings suit any method, so they outlast a change of method.
_LOOKUP_KEYS = (("drafter", "lookup"), ("drafter", "max_lookup_tokens"))

# The options that Draftgate reads itself, and the place of each in a deployment.
OWN_OPTIONS: dict[str, Key] = {
    "model": ("model",),
    "preset": PRESET,
    "spec_method": METHOD,
    "spec_model": ("drafter", "model"),
    "spec_tokens": _K,
    "max_spec_tokens": ("drafter", "max_speculative_tokens"),
    "spec_lookup": ("drafter", "lookup"),
    "max_lookup_tokens": ("drafter", "max_lookup_tokens"),
    "draft_vocab_size": ("drafter", "draft_vocab_size"),
    "speculative_config": ("drafter",),
    **{name: ("server", name) for name in Server.model_fields},
}

PREFIX = "DRAFTGATE_"
VARIABLES = {PREFIX + name.upper(): name for name in (*OWN_OPTIONS, "api_key")}
CONFIG_VARIABLE = "DRAFTGATE_CONFIG"
ADMIN_KEY_VARIABLE = "DRAFTGATE_ADMIN_KEY"
# These two describe the container. They have no key in the file, which may be served anywhere.
METRICS_KEY_VARIABLE = "DRAFTGATE_METRICS_KEY_FILE"
PUBLISHED_VARIABLE = "DRAFTGATE_PUBLISHED_ON"
_READ_ELSEWHERE = (CONFIG_VARIABLE, ADMIN_KEY_VARIABLE, METRICS_KEY_VARIABLE, PUBLISHED_VARIABLE)
# vLLM has its own variables for two of the limits. Draftgate's beat them.
VLLM_LIMITS = {"max_n": "VLLM_MAX_N_SEQUENCES", "max_prompts": "VLLM_MAX_COMPLETION_PROMPTS"}

# A number such as 32K or 1.5k. vLLM allows a fraction only with a decimal, lower-case unit.
_WITH_UNIT = re.compile(r"(\d{1,20}(?:\.\d+(?=[kmgt]))?)([kmgtKMGT])")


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
        if earlier is not None and key == _K and "auto" in (earlier.value, value):
            # One flag thus steers a --speculative-config that was brought from `vllm serve`.
            self.settings[key] = Setting(value, origin) if value == "auto" else earlier
            return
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
        """Set what vLLM writes as `--speculative-config.key value`."""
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
        """Merge two layers. Where both have a setting, this one wins."""
        kept = lower.settings
        # One method's checkpoint, K and options mean nothing to another.
        if self.replaces_drafter or _methods_differ(self, lower):
            kept = {k: v for k, v in kept.items() if k[0] != "drafter" or k in _LOOKUP_KEYS}
        if self._removes_drafter():
            kept = {key: setting for key, setting in kept.items() if key not in _LOOKUP_KEYS}
        return Layer({**kept, **self.settings})

    def _removes_drafter(self) -> bool:
        if METHOD in self.settings:
            return drafters.find(str(self.settings[METHOD].value)).name == "none"
        return self.replaces_drafter and ("drafter", "model") not in self.settings


def _methods_differ(*layers: Layer) -> bool:
    given = (layer.settings[METHOD].value for layer in layers if METHOD in layer.settings)
    return len({drafters.find(str(method)) for method in given}) > 1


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


def read_preset(setting: Setting) -> Layer:
    name = fold(str(setting.value))
    if name not in presets():
        advice = suggest(name, presets(), "`draftgate presets` lists them.")
        raise UsageError(f"{setting.origin}: there is no preset called {name!r}. {advice}")
    preset, origin, layer = presets()[name], f"preset {name}", Layer()
    layer.set(("model",), preset.model, origin)
    for section, settings in (("drafter", preset.drafter), ("engine", preset.engine)):
        for key, value in settings.items():
            layer.set((section, key), value, origin)
    return layer


def read_environment(environ: Mapping[str, str]) -> Layer:
    layer = Layer()
    for variable, value in environ.items():
        if not variable.startswith(PREFIX) or variable in _READ_ELSEWHERE:
            continue
        # Compose passes a variable that is not set as an empty one. `keys` refuses an empty key.
        if not value.strip() or from_kubernetes(variable, value):
            continue
        if variable in VARIABLES:
            layer.set_option(VARIABLES[variable], value.strip(), variable)
        else:
            advice = suggest(variable, [*VARIABLES, *_READ_ELSEWHERE], "Unset it.")
            logger.warning("%s is not a Draftgate variable and has no effect. %s", variable, advice)
    for name, variable in VLLM_LIMITS.items():
        if OWN_OPTIONS[name] not in layer.settings:
            layer.set_option(name, environ.get(variable, "").strip() or None, variable)
    return layer


def from_kubernetes(variable: str, value: str) -> bool:
    """A Service named draftgate gives every pod variables such as `DRAFTGATE_PORT=tcp://...`."""
    return value.startswith("tcp://") or "_SERVICE_" in variable or "_PORT_" in variable


def option_name(spelling: object) -> str:
    """Turn `--Max-Model-Len` into `max_model_len`. Any JSON keys after a dot stay as they are."""
    name, dot, rest = str(spelling).strip().lstrip("-").partition(".")
    return name.lower().replace("-", "_") + dot + rest


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def nest(path: str, value: Any) -> dict[str, Any]:
    """Expand one of vLLM's dotted flags: `--option.a.b 1` means `--option '{"a": {"b": 1}}'`."""
    if path.endswith("+"):
        value = str(value).split(",")
    elif isinstance(value, str) and (match := _WITH_UNIT.fullmatch(value)):
        number, unit = match.groups()
        base = 1000 if unit.islower() else 1024
        value = int(float(number) * base ** (1 + "kmgt".index(unit.lower())))
    elif isinstance(value, str):
        value = json_or_text(value)
    first, *inner = path.removesuffix("+").split(".")
    for key in reversed(inner):
        value = {key: value}
    return {first: value}


def merge(earlier: Any, later: Any) -> Any:
    """Join two dotted flags of one option, as vLLM does."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: merge(earlier.get(key), value) for key, value in later.items()}
    if isinstance(earlier, list) and isinstance(later, list):
        return earlier + later
    return later
