"""Merge the layers of a preset, a file, the environment and the flags, and validate the result."""

import logging
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from drafters import DrafterError, find
from drafters.fit.features import NEEDS_DRAFTER

from ..errors import UsageError
from ..utils.text import nearest, suggest
from .deployment import NEW_HEADS, Deployment, Drafter, Server
from .file import read_file
from .flags import CommandLine, split_flags
from .invocation import invocation_of
from .keys import check_api_keys
from .layers import CONFIG_VARIABLE, METHOD, PRESET, Layer, Setting, read_environment, read_preset

logger = logging.getLogger(__name__)


def load_deployment(argv: Sequence[str], environ: Mapping[str, str]) -> Deployment:
    """Flags beat `DRAFTGATE_*` variables, which beat the file, which beats a preset."""
    flags = split_flags(argv)
    path = config_path(flags, environ)
    file = Layer() if path is None else read_file(path)
    layers = [file, read_environment(environ), flags.layer]
    if named := [layer.settings[PRESET] for layer in layers if PRESET in layer.settings]:
        layers.insert(0, read_preset(named[-1]))
    merged = reduce(lambda lower, higher: higher.over(lower), layers)
    if named:
        _warn_if_overridden(layers[0], merged, named[-1])

    deployment = _validate(merged, flags.for_vllm)
    _check_drafter(deployment)
    check_api_keys(deployment, environ)
    arguments, secrets = invocation_of(layers[-2], layers[-1], path, flags.for_vllm)
    return deployment.model_copy(update={"arguments": (*arguments,), "secret_flags": (*secrets,)})


def config_path(flags: CommandLine, environ: Mapping[str, str]) -> Path | None:
    if flags.config is not None:
        return Path(flags.config).expanduser()
    name = environ.get(CONFIG_VARIABLE, "").strip()
    return Path(name).expanduser() if name else None


def _warn_if_overridden(preset: Layer, merged: Layer, name: Setting) -> None:
    """A file that names its own model and drafter, such as deploy/rocm.yaml, beats a preset."""
    keys = [key for key in preset.settings if key in (("model",), METHOD, ("drafter", "model"))]
    used = {key: merged.settings.get(key) for key in keys}
    if any(setting is preset.settings[key] for key, setting in used.items()):
        return
    if any(one is None or one.value != preset.settings[key].value for key, one in used.items()):
        logger.warning(
            "%s: the preset's model and drafter are both overridden by %s. Remove one of the two.",
            name.origin,
            merged.settings[("model",)].origin,
        )


def _validate(layer: Layer, engine_flags: tuple[str, ...]) -> Deployment:
    data: dict[str, Any] = {}
    for (*section, name), setting in layer.settings.items():
        (data.setdefault(section[0], {}) if section else data)[name] = setting.value
    origins = {key: setting.origin for key, setting in layer.settings.items()}
    try:
        return Deployment(**data, origins=origins, engine_flags=engine_flags)
    except ValidationError as error:
        raise UsageError("\n".join(_explain(item, layer) for item in error.errors())) from error


def _explain(error: Mapping[str, Any], layer: Layer) -> str:
    key = tuple(error["loc"][:2])
    setting = layer.settings[key]
    if error["type"] == "extra_forbidden":
        otherwise = f"The keys there are {', '.join(Server.model_fields)}."
        hint = suggest(key[-1], Server.model_fields, otherwise)
        if key[-1] == "api_key":
            hint = "It belongs under `engine`. Or name a file of keys as `api_key_file`."
        return f"{setting.origin}: unknown key {key[-1]!r} under `server`. {hint}"
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{setting.origin}: {'.'.join(key)} cannot be {setting.value!r}: {reason}."


def _check_drafter(deployment: Deployment) -> None:
    for key in deployment.drafter.options:
        where = deployment.origin("drafter", key)
        # None of vLLM's own keys is this close to one of ours, so this must be a misspelling.
        if meant := nearest(key, Drafter.model_fields, cutoff=0.8):
            raise UsageError(f"{where}: unknown drafter key {key!r}. Did you mean {meant!r}?")
    method = deployment.drafter.method
    if deployment.drafter.asks_for_lookup and method and find(method).name == "none":
        raise UsageError(f"{deployment.origin('drafter', 'lookup')}: {NEEDS_DRAFTER}")
    k, max_k = deployment.drafter.fixed_tokens, deployment.drafter.max_speculative_tokens
    if k and max_k and k > max_k:
        raise UsageError(
            f"{deployment.origin('drafter', 'max_speculative_tokens')}: max K is {max_k}, but K is "
            f"fixed at {k} ({deployment.origin('drafter', 'num_speculative_tokens')}). "
            "Raise max K, or set K to auto."
        )
    if deployment.server.learn and method and find(method).name in NEW_HEADS:
        return  # Such a head can begin from nothing.
    try:
        deployment.drafter.speculative_config()
    except DrafterError as error:
        raise UsageError(f"{deployment.origin('drafter', error.key)}: {error}") from error
