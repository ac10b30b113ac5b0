"""Draftgate's own defaults never serve the network with no key.

In a container the gateway must listen on every interface, so the image, Compose and the chart set
DRAFTGATE_HOST. They also set DRAFTGATE_PUBLISHED_ON, to the address at which that port may be
reached from outside. A host that the user chose is served as vLLM serves it.
"""

import ipaddress
from collections.abc import Mapping

from drafters.releases import installed_release

from .deployment import Deployment
from .keys import has_api_key
from .sources.environment import PUBLISHED_VARIABLE
from .vllm_flags import engine_options

KEY_NEEDED = (
    "No API key is set, and other machines may be able to reach this container. Set "
    "DRAFTGATE_API_KEY or DRAFTGATE_API_KEY_FILE, or to let anyone use the model, pass --no-auth "
    "(DRAFTGATE_NO_AUTH=true)."
)


def lacks_required_key(deployment: Deployment, environ: Mapping[str, str]) -> bool:
    published = environ.get(PUBLISHED_VARIABLE, "").strip()
    if not published or deployment.origin("server", "host") != "DRAFTGATE_HOST":
        return False
    if is_loopback(published) or is_loopback(deployment.server.host):
        return False
    if engine_options(deployment, installed_release()).get("uds"):
        return False
    return not (deployment.server.no_auth or has_api_key(deployment, environ))


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.strip("[] ")).is_loopback
    except ValueError:
        return address.lower() == "localhost"
