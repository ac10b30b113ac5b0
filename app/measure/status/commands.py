"""Whole shell commands for the deployment that a gateway runs, from the arguments that it shows."""

import os
import shlex
from dataclasses import dataclass

from ...config.deployment import Server
from ...config.layers import OWN_OPTIONS, flag_of
from .snapshot import Snapshot

_OF_THE_SERVER = tuple(map(flag_of, Server.model_fields))
_OF_THE_DRAFTER = tuple(flag_of(name) for name, key in OWN_OPTIONS.items() if key[0] == "drafter")
# Without its key, a gateway that is started again would serve anyone. This stops the shell instead.
_NEEDS_KEY = 'DRAFTGATE_API_KEY="${DRAFTGATE_API_KEY:?}" '


@dataclass(frozen=True)
class Commands:
    """Those that need the gateway's arguments are None if the caller was not shown them."""

    url: str
    now: Snapshot

    @property
    def recording(self) -> str | None:
        return self.now.labels.get("record") or None

    @property
    def secrets(self) -> list[str]:
        return self.now.labels.get("secrets", "").split()

    def serve(self, *flags: str) -> str | None:
        """Each of `flags` replaces the gateway's own value, and a new method its whole drafter."""
        replaced = tuple(flag.partition("=")[0] for flag in flags)
        replaced += _OF_THE_DRAFTER * ("--spec-method" in replaced)
        return self._command("serve", replaced, flags, _NEEDS_KEY * ("--api-key" in self.secrets))

    def tool(self, name: str, *flags: str) -> str | None:
        return self._command(name, _OF_THE_SERVER, flags)

    def watch(self) -> str:
        return shlex.join(["draftgate", "status", f"--url={self.url}", "--watch"])

    def unpin(self) -> str:
        url = shlex.quote(f"{self.url}/admin/speculation")
        body = shlex.quote('{"num_speculative_tokens": "auto"}')
        return f'curl -X PUT -H "x-api-key: $DRAFTGATE_ADMIN_KEY" -d {body} {url}'

    def _command(
        self, name: str, dropped: tuple[str, ...], added: tuple[str, ...], prefix: str = ""
    ) -> str | None:
        if (arguments := self.now.labels.get("arguments")) is None:
            return None
        kept = (
            w
            for w in shlex.split(arguments)
            if w.partition("=")[0].partition(".")[0] not in dropped
        )
        folder = self.now.labels["folder"]  # The arguments may have paths that start there.
        move = f"cd {shlex.quote(folder)} && " * (folder != os.getcwd())
        return move + prefix + shlex.join(["draftgate", name, *kept, *added])
