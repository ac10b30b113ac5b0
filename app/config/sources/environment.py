"""Read the `DRAFTGATE_*` variables."""

import logging
from collections.abc import Mapping

from ...utils.text import suggest
from .layer import OWN_OPTIONS, Layer

logger = logging.getLogger(__name__)

PREFIX = "DRAFTGATE_"
CONFIG_VARIABLE = "DRAFTGATE_CONFIG"
ADMIN_KEY_VARIABLE = "DRAFTGATE_ADMIN_KEY"
# These two describe the container, and so are no settings: a file could be served anywhere.
METRICS_KEY_VARIABLE = "DRAFTGATE_METRICS_KEY_FILE"
PUBLISHED_VARIABLE = "DRAFTGATE_PUBLISHED_ON"
_READ_ELSEWHERE = (CONFIG_VARIABLE, ADMIN_KEY_VARIABLE, METRICS_KEY_VARIABLE, PUBLISHED_VARIABLE)
VARIABLES = {PREFIX + name.upper(): name for name in (*OWN_OPTIONS, "api_key")}
# vLLM has its own variables for two of the limits. Ours beat them.
VLLM_LIMITS = {"max_n": "VLLM_MAX_N_SEQUENCES", "max_prompts": "VLLM_MAX_COMPLETION_PROMPTS"}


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
    """A Service named draftgate gives every pod `DRAFTGATE_PORT=tcp://...` and its like."""
    return value.startswith("tcp://") or "_SERVICE_" in variable or "_PORT_" in variable
