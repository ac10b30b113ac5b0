"""What one large body costs the front end."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import httpx

from app.config.deployment import Server as Settings
from benchmarks.soak.servers import MODEL
from testkit.process import ServerProcess

LIMIT = int(Settings().max_body_bytes)
SIZES = (LIMIT // 10, LIMIT - 1024)
_CHAT = "/v1/chat/completions"


def _chat(text: str) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": text}]}


# A route, and fields of about the given size.
KINDS: dict[str, tuple[str, Callable[[int], dict[str, object]]]] = {
    "served, with padding": (_CHAT, lambda size: _chat("a") | {"user": "a" * size}),
    "a prompt too long": (_CHAT, lambda size: _chat("abc " * (size // 4))),
    "too many token ids": ("/v1/completions", lambda size: {"prompt": [7] * (size // 2)}),
    "a list of wrong items": (_CHAT, lambda size: {"messages": [7] * (size // 2)}),
    "a list of empty objects": (_CHAT, lambda size: {"messages": [{}] * (size // 3)}),
    "text to tokenize": ("/tokenize", lambda size: {"prompt": "abc " * (size // 4)}),
}
# At these sizes `vllm serve` would need more memory than most machines have.
TOO_MUCH_FOR_VLLM = ("a list of wrong items", "a list of empty objects", "text to tokenize")


@dataclass(frozen=True)
class Cost:
    kind: str
    size: int
    status: int
    seconds: float
    peak_mb: int


def cost(server: ServerProcess, kind: str, size: int) -> Cost:
    route, fields = KINDS[kind]
    body = json.dumps({"model": MODEL, "max_tokens": 1, **fields(size)}, separators=(",", ":"))
    rise, started = peak_from_now(server), time.perf_counter()
    response = httpx.post(
        server.url + route,
        content=body,
        headers={"content-type": "application/json"},
        timeout=600,
        trust_env=False,
    )
    seconds = round(time.perf_counter() - started, 2)
    return Cost(kind, len(body), response.status_code, seconds, rise())


def peak_from_now(server: ServerProcess) -> Callable[[], int]:
    """Gives the rise in the front end's peak memory, in MB."""
    process = Path("/proc", str(server.process.pid))
    (process / "clear_refs").write_text("5")  # Resets the peak.
    before = _peak(process)
    return lambda: (_peak(process) - before) // 10**6


def _peak(process: Path) -> int:
    return 1024 * int((process / "status").read_text().partition("VmHWM:")[2].split()[0])
