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
_NUMBERS, _ITEMS = Settings().max_json_numbers - 100, Settings().max_json_items - 100
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_MESSAGE = {"role": "user", "content": "a"}
_JSON = {"content-type": "application/json"}
# A route, and a function that makes a body's fields at about the given size.
Kind = tuple[str, Callable[[int], dict[str, object]]]


def _chat(text: str) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": text}]}


KINDS: dict[str, Kind] = {
    "served, with padding": (_CHAT, lambda size: _chat("a") | {"user": "a" * size}),
    "a prompt too long": (_CHAT, lambda size: _chat("abc " * (size // 4))),
    "too many token ids": (_COMPLETIONS, lambda size: {"prompt": [7] * (size // 2)}),
    "a list of wrong items": (_CHAT, lambda size: {"messages": [7] * (size // 2)}),
    "a list of empty objects": (_CHAT, lambda size: {"messages": [{}] * (size // 3)}),
    "text to tokenize": ("/tokenize", lambda size: {"prompt": "abc " * (size // 4)}),
}
# Bodies that each go as far as one of Draftgate's limits allows.
WORST_CASES: dict[str, Kind] = {
    "too many ids to detokenize": ("/detokenize", lambda size: {"tokens": [7] * (size // 2)}),
    "the most token ids": (_COMPLETIONS, lambda _: {"prompt": [7] * _NUMBERS}),
    "the most ids, in 1,000 prompts": (
        _COMPLETIONS,
        lambda _: {"prompt": [[7] * (_NUMBERS // 1000)] * 1000},
    ),
    "the most wrong items": (_CHAT, lambda _: {"messages": [7] * _NUMBERS}),
    "the most messages": (_CHAT, lambda _: {"messages": [_MESSAGE] * (_ITEMS // 5)}),
    "the most ids to detokenize": ("/detokenize", lambda _: {"tokens": [7] * 10**6}),
    "the most text to tokenize": ("/tokenize", lambda _: {"prompt": "a" * 10**6}),
    "the longest numbers": (_CHAT, lambda size: {"a": [10**639] * (size // 650)}),
}
# At full size, `vllm serve` would need more memory than most machines have.
TOO_MUCH_FOR_VLLM = ("a list of wrong items", "a list of empty objects", "text to tokenize")


@dataclass(frozen=True)
class Cost:
    kind: str
    size: int
    status: int
    seconds: float
    peak_mb: int


def body_of(kind: str, size: int = SIZES[-1]) -> tuple[str, bytes]:
    route, fields = (KINDS | WORST_CASES)[kind]
    whole = {"model": MODEL, "max_tokens": 1, **fields(size)}
    return route, json.dumps(whole, separators=(",", ":")).encode()


def send(url: str, route: str, body: bytes) -> int:
    response = httpx.post(url + route, content=body, headers=_JSON, timeout=600, trust_env=False)
    return response.status_code


def cost(server: ServerProcess, kind: str, size: int) -> Cost:
    route, body = body_of(kind, size)
    rise, started = peak_from_now(server), time.perf_counter()
    status = send(server.url, route, body)
    seconds = round(time.perf_counter() - started, 2)
    return Cost(kind, len(body), status, seconds, rise())


def peak_from_now(server: ServerProcess) -> Callable[[], int]:
    """A function that gives how many MB the API process's peak memory has risen since this call."""
    process = Path("/proc", str(server.process.pid))
    (process / "clear_refs").write_text("5")  # Resets the peak.
    before = _peak(process)
    return lambda: (_peak(process) - before) // 10**6


def _peak(process: Path) -> int:
    return 1024 * int((process / "status").read_text().partition("VmHWM:")[2].split()[0])
