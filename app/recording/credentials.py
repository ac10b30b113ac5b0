"""Take the credentials out of a request's body, and leave what the model is shown as it is.

Fields are known by their names at any depth, because clients add fields that no schema lists, and
tools can be declared inside a conversation too.
"""

import functools
import re
from typing import Any, Literal

_CREDENTIAL = re.compile(
    r"(?:(?<!cache)keys?|keyid|token|secrets?|passw(?:or)?d|passphrase"
    r"|credentials?|auth|authorization|authentication|bearer|jwt|headers?|cookies?"
    r"|connectionstring|^env)$"
)
_ADDRESS = re.compile(r"(?:ur[li]s?|endpoint|apibase|webhook|callback)$")
# These hold the prompt or a grammar, in which `password` may well be the name of an argument.
_SHOWN = re.compile(
    r"(?:prompt|arguments|documents|chattemplatekwargs|inputexamples|structuredoutputs"
    r"|responseformat|guidedjson|(?:input|output|json)?schema)$"
)
_CONVERSATION = ("messages", "input", "system")
_USER_INFO = re.compile(r"^(\s*[\w+.-]+://)[^/?#]*@")
_SIGNED = re.compile(r"(?i)(?:^|[&;#])[^=&;#]*(?:sig|token|key|auth|secret|passw|credential|jwt)")


def remove_credentials(body: dict[str, Any]) -> bool:
    """Change the body in place, and return whether it had any credentials."""
    changed = False
    # Each value comes with whether it is part of the conversation, where URLs point to media.
    pending: list[tuple[Any, bool]] = [(body, False)]
    while pending:
        node, media = pending.pop()
        if isinstance(node, list):
            pending += [(item, media) for item in node if isinstance(item, dict | list)]
            continue
        for name, value in list(node.items()):
            if not (value and isinstance(value, str | dict | list)):
                continue
            kind = _kind_of(name[-64:])  # The cache must hold no long text of a user's.
            # Beside a function's name, these are its schema and the arguments of a call to it.
            of_a_function = name in ("parameters", "input") and "name" in node and node is not body
            if kind == "shown" or of_a_function:
                continue
            # A server's URL is removed whole, because its path or host may be the secret.
            if kind == "credential" or (kind == "address" and not media):
                del node[name]
                changed = True
            elif not isinstance(value, str):
                inside = name in _CONVERSATION if node is body else media and name != "tools"
                pending.append((value, inside))
            elif kind == "address" and (plain := _unsigned(value)) != value:
                node[name], changed = plain, True
    return changed


@functools.lru_cache(1024)
def _kind_of(name: str) -> Literal["shown", "credential", "address"] | None:
    name = re.sub(r"[\W_]", "", name.lower())
    if _SHOWN.match(name):
        return "shown"
    if _CREDENTIAL.search(name):
        return "credential"
    return "address" if _ADDRESS.search(name) else None


def _unsigned(url: str) -> str:
    """A media URL without its password, and without a query that signs it."""
    if url.startswith("data:"):
        return url
    plain, _, query = (url := _USER_INFO.sub(r"\1", url)).partition("?")
    return plain if _SIGNED.search(query) else url
