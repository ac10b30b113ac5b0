"""`--key-name` and `--since`, which take only some of a recording's requests."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from ..errors import UsageError
from ..utils.text import printable, suggest
from .prompt import Prompt

_NAMES_LISTED = 10


@dataclass(frozen=True)
class Selection:
    key_names: Sequence[str] = ()
    # Unix time.
    since: float | None = None

    def takes(self, prompt: Prompt) -> bool:
        is_recent = self.since is None or (prompt.arrived_at or 0) >= self.since
        return is_recent and (not self.key_names or prompt.key_name in self.key_names)

    def __str__(self) -> str:
        """A phrase that follows "requests", with a space in front, or nothing."""
        whose = f" of {', '.join(self.key_names)}" * bool(self.key_names)
        return whose + (f" since {_time(self.since)}" if self.since is not None else "")

    def require_some(self, path: object, taken: int, names: Collection[str], latest: float) -> None:
        """`names` and `latest` are the key names and the last arrival of the whole workload."""
        if unknown := next((name for name in self.key_names if name not in names), None):
            listed = f"It has {', '.join(sorted(names)[:_NAMES_LISTED])}."
            hint = (
                suggest(unknown[:64], names, listed)
                if names
                else "It names no keys, so drop --key-name."
            )
            raise UsageError(printable(f"{path} has no request of the key {unknown!r}. {hint}"))
        if not taken:
            last = f"Its last is from {_time(latest)}. Give an earlier --since."
            hint = last if latest else "It has no arrival times, so drop --since."
            raise UsageError(printable(f"{path} has no requests{self}. {hint}"))


EVERYTHING = Selection()


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(" ", "minutes")
