"""What the gateway prints once it is ready."""

import json
import shlex
import socket
from collections.abc import Mapping
from types import MappingProxyType

from drafters.fit.switches import Switch

from ..config.fallback import Fallback
from ..config.keys import is_loopback

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def exposure_warning(listener: socket.socket, has_keys: bool, published: str = "") -> str | None:
    """`published` is the host's address to which a container's port is mapped, if it is known."""
    if has_keys or listener.family == socket.AF_UNIX:
        return None
    host, port = listener.getsockname()[:2]
    if is_loopback(host) or is_loopback(published):
        return None
    return (
        f"WARNING: NO API KEY IS SET, AND THE GATEWAY LISTENS ON {host}. Anyone who can reach port "
        f"{port} can use the model. Set DRAFTGATE_API_KEY or --api-key-file, or --host 127.0.0.1."
    )


def banner(
    listener: socket.socket,
    *,
    tls: bool,
    has_keys: bool,
    model: str,
    drafter: str,
    graphs: str,
    fallback: Fallback | None = None,
    switches: Mapping[str, Switch] = MappingProxyType({}),
) -> str:
    scheme = "https" if tls else "http"
    curl = ["curl"]
    if listener.family == socket.AF_UNIX:
        curl += ["--unix-socket", listener.getsockname()]
        url, address = f"{scheme}://localhost", f"unix:{listener.getsockname()}"
    else:
        bound, port = listener.getsockname()[:2]
        host = _LOOPBACK.get(bound, bound)
        url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        address = url if host == bound else f"{url} and on every other interface"
    body = {
        "model": model,
        "messages": [{"role": "user", "content": "Write a Python function to reverse a string."}],
        "max_tokens": 64,
        "temperature": 0,
    }
    curl += [f"{url}/v1/chat/completions", "-H", "Content-Type: application/json"]
    command = shlex.join([*curl, "-d", json.dumps(body)])
    if has_keys:
        command += ' -H "Authorization: Bearer $DRAFTGATE_API_KEY"'
    warning = f"  Warning: {fallback}\n" if fallback else ""
    features = "".join(
        f"    {name + ':':<12}{'on ' if one.on else 'off'}  {one.why}\n"
        for name, one in switches.items()
    )
    return (
        f"\nDraftgate is ready at {address}\n"
        f"  Model:   {model}\n"
        f"  Drafter: {drafter}\n{features}{warning}"
        f"  Graphs:  {graphs}\n"
        f"  Gauges:  {url}/metrics\n"
        f"  Try:     {command}\n"
    )
