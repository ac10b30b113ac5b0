"""Read and check keys. A mistake in one never opens the server, and no error shows a key."""

import ipaddress
import re
from collections.abc import Mapping

from drafters.releases import installed_release

from ..errors import UsageError
from ..utils.text import nearest
from .deployment import Deployment
from .flags import engine_options, read_flags
from .layers import ADMIN_KEY_VARIABLE, PUBLISHED_VARIABLE, from_kubernetes

KEY_NEEDED = (
    "No API key is set, and other machines may be able to reach this container. Set "
    "DRAFTGATE_API_KEY or DRAFTGATE_API_KEY_FILE, or to let anyone use the model, pass --no-auth "
    "(DRAFTGATE_NO_AUTH=true)."
)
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
            f"{where}: the key is empty, perhaps because a variable is not set. "
            "Give a key, or leave this out."
        )
    if _UNEXPANDED.fullmatch(key):
        raise UsageError(
            f"{where}: this is a placeholder that nothing has filled in, and anyone could guess "
            "it. Draftgate expands no variables: give the key itself, or set DRAFTGATE_API_KEY."
        )
    return key


def check_api_keys(deployment: Deployment, environ: Mapping[str, str]) -> None:
    """Refuse a bad key before vLLM loads. The engine checks them again as vLLM parsed them."""
    if given := _given_keys(deployment, environ):
        where, keys = given
        for key in keys or [""]:
            checked_key(key, where)
    elif deployment.server.api_key_file is None:
        _refuse_lost_key(environ, deployment.server.no_auth)


def _given_keys(
    deployment: Deployment, environ: Mapping[str, str]
) -> tuple[str, list[object]] | None:
    """The strongest source of keys other than a key file, and its keys."""
    given = read_flags(deployment.engine_flags, installed_release())
    if flags := [flag for flag in given if flag.name == "api_key"]:
        return "--api-key", list(flags[-1].values)
    if (in_file := deployment.engine.get("api_key")) is not None:
        keys = in_file if isinstance(in_file, list) else [in_file]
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
        raise UsageError(f"{ADMIN_KEY_VARIABLE} cannot be sent in a header. Use printable ASCII.")
    return checked_key(key, ADMIN_KEY_VARIABLE)


def lacks_required_key(deployment: Deployment, environ: Mapping[str, str]) -> bool:
    """Whether Draftgate's own defaults would serve the network with no key.

    In a container the gateway must listen on every interface, so the image, Compose and the chart
    set DRAFTGATE_HOST. They also set DRAFTGATE_PUBLISHED_ON to the address at which the port can be
    reached from outside. A host that the user chose is served as vLLM serves it.
    """
    published = environ.get(PUBLISHED_VARIABLE, "").strip()
    if not published or deployment.origin("server", "host") != "DRAFTGATE_HOST":
        return False
    if is_loopback(published) or is_loopback(deployment.server.host):
        return False
    if engine_options(deployment, installed_release()).get("uds"):
        return False
    server = deployment.server
    return not (server.no_auth or server.api_key_file or _given_keys(deployment, environ))


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.strip("[] ")).is_loopback
    except ValueError:
        return address.lower() == "localhost"
