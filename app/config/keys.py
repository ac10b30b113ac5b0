"""Read and check keys. A mistake in one never opens the server, and no error shows a key."""

import re
from collections.abc import Mapping

from drafters.releases import installed_release

from ..errors import UsageError
from ..utils.text import nearest
from .deployment import Deployment
from .sources.environment import ADMIN_KEY_VARIABLE, from_kubernetes
from .vllm_flags import read_flags

_VARIABLES = ("DRAFTGATE_API_KEY", "DRAFTGATE_API_KEY_FILE", "VLLM_API_KEY")
# What a shell, Kubernetes, Windows or a template leaves where it did not put a value.
_UNEXPANDED = re.compile(
    r".*(?:\$\{[A-Za-z_]\w*(?:[-:?][^}]*)?\}|\$\([A-Z_][A-Z\d_]*\)|\{\{.+\}\}).*"
    r"|\$[A-Z][A-Z_]+\d*|%[A-Z][A-Z\d_]+%|<no value>|<nil>|None|null|undefined"
)


def checked_key(given: object, where: str) -> str:
    if isinstance(given, dict | list):
        raise UsageError(f"{where}: a key is one line of text. Put it in quotes.")
    if not (key := "" if given is None else str(given).strip()):
        raise UsageError(
            f"{where}: the key is empty, as from a variable that is not set. "
            "Give a key, or leave this out."
        )
    if _UNEXPANDED.fullmatch(key):
        raise UsageError(
            f"{where}: this is a placeholder that nothing has filled in, and anyone could guess "
            "it. Draftgate expands no variables: give the key itself, or set DRAFTGATE_API_KEY."
        )
    return key


def check_api_keys(deployment: Deployment, environ: Mapping[str, str]) -> None:
    """Refuse a bad key before vLLM loads. `engine` checks the parsed keys again."""
    if given := _given_keys(deployment, environ):
        where, keys = given
        for key in keys or [""]:
            checked_key(key, where)
    elif deployment.server.api_key_file is None:
        _refuse_lost_key(environ, deployment.server.no_auth)


def has_api_key(deployment: Deployment, environ: Mapping[str, str]) -> bool:
    return bool(deployment.server.api_key_file or _given_keys(deployment, environ))


def _given_keys(
    deployment: Deployment, environ: Mapping[str, str]
) -> tuple[str, list[object]] | None:
    """The strongest source of keys other than a key file, and its keys."""
    given = read_flags(deployment.engine_flags, installed_release())
    if flags := [flag for flag in given if flag.name == "api_key"]:
        return "--api-key", list(flags[-1].values)
    if (stated := deployment.engine.get("api_key")) is not None:
        keys = stated if isinstance(stated, list) else [stated]
        return deployment.origin("engine", "api_key"), keys
    if key := environ.get("VLLM_API_KEY"):
        return "VLLM_API_KEY", [key]
    return None


def _refuse_lost_key(environ: Mapping[str, str], no_auth: bool) -> None:
    """No key is set, so a variable that was meant to be one would leave the server open."""
    for variable, value in environ.items():
        if variable in _VARIABLES:
            if value or not no_auth:
                checked_key(value, variable)
        elif value and not from_kubernetes(variable, value) and (meant := _meant(variable.upper())):
            raise UsageError(
                f"{variable} has no effect, so no key is set. Rename it {meant}, or unset it."
            )


def _meant(variable: str) -> str | None:
    if "ADMIN" in variable or "METRICS" in variable:
        return None
    if variable.startswith("DRAFTGATE_") and "KEY" in variable:
        return nearest(variable, _VARIABLES[:2], cutoff=0)
    return nearest(variable, _VARIABLES[:2], cutoff=0.9)


def read_admin_key(environ: Mapping[str, str]) -> str | None:
    if not (key := environ.get(ADMIN_KEY_VARIABLE, "").strip()):
        return None  # The route is then not served.
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{ADMIN_KEY_VARIABLE} holds a character that a header cannot. Use ASCII.")
    return checked_key(key, ADMIN_KEY_VARIABLE)
