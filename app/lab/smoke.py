"""A first look at a deployment: does it answer, draft, refuse strangers and reach its dashboard?"""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

import httpx

from ..errors import DraftgateError
from .bench.results import Run
from .client.endpoint import Endpoint
from .client.load import Load, run_load

# Any model can go on with this, and any drafter that fits can guess it.
_WORDS = "red, green, blue, " * 8
_PROMPT = [{"role": "user", "content": f"{_WORDS}red"}]
_TOKENS = 16
_AT_ONCE = 4
_ENOUGH_DRAFT_TOKENS = 8
_MONITORING_SECONDS = 60
_NO_USABLE_ANSWER = (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError)


@dataclass(frozen=True)
class Finding:
    name: str
    level: Literal["ok", "failed", "note"]
    message: str


@dataclass(frozen=True)
class Stack:
    gateway: Endpoint
    prometheus: str | None
    grafana: str | None
    wait: float


async def smoke(stack: Stack) -> AsyncIterator[Finding]:
    gateway = stack.gateway
    async with httpx.AsyncClient(timeout=10) as stranger:

        async def succeeds(url: str) -> bool:
            return (await stranger.get(url)).is_success

        if not await _eventually(lambda: succeeds(f"{gateway.root}/ready"), stack.wait):
            raise DraftgateError(
                f"{gateway.root} was not ready within {stack.wait:g} s. "
                "Read the gateway's log, and check --url."
            )
        model = await gateway.find_model(None)
        yield Finding("ready", "ok", f"It serves {model}.")
        yield await _access(stranger, gateway)
        chat = await run_load(gateway, Load(model, [_PROMPT], _TOKENS), 1, 1)
        text = Load(model, [_PROMPT], _TOKENS, chat=False, ignore_eos=True)
        batch = await run_load(gateway, text, _AT_ONCE, _AT_ONCE)
        yield _answers("chat", chat)
        yield _answers("batch", batch)
        yield _drafts(batch, await _metrics(stranger, gateway))
        wait = min(stack.wait, _MONITORING_SECONDS)
        if stack.prometheus:
            yield await _prometheus(stranger, stack.prometheus.rstrip("/"), model, wait)
        if stack.grafana:
            yield await _grafana(stranger, stack.grafana.rstrip("/"), wait)


async def _eventually(condition: Callable[[], Awaitable[bool]], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(*_NO_USABLE_ANSWER):
            if await condition():
                return True
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(1)


async def _access(stranger: httpx.AsyncClient, gateway: Endpoint) -> Finding:
    if (await stranger.get(f"{gateway.url}/models")).status_code == httpx.codes.UNAUTHORIZED:
        return Finding("access", "ok", "A request with no key is refused.")
    return Finding("access", "note", "No key is needed. Set one before you publish the port.")


def _answers(name: str, run: Run) -> Finding:
    if run.failures:
        return Finding(name, "failed", f"A request failed ({run.failures[0]}). Read the log.")
    return Finding(name, "ok", f"{run.tokens} tokens were streamed in {run.seconds:.1f} s.")


async def _metrics(client: httpx.AsyncClient, gateway: Endpoint) -> str:
    with contextlib.suppress(httpx.HTTPError):
        return (await client.get(f"{gateway.root}/metrics")).text
    return ""


def _drafts(run: Run, metrics: str) -> Finding:
    counters = run.counters
    if not counters.accepted and (counters.verified or 0) < _ENOUGH_DRAFT_TOKENS:
        why = "That is right if no drafter is set, or if K is 0 at this load."
        return Finding("drafts", "note", f"Too few were verified to tell. {why}")
    if not counters.accepted and re.search(r'[{,]method="(ngram|suffix)"', metrics):
        why = "That is right for n-gram and suffix where an answer repeats nothing."
        return Finding("drafts", "note", f"No draft token was accepted. {why}")
    if not counters.accepted:
        cure = "Check that the drafter was made for this model, or try another attention backend."
        return Finding("drafts", "failed", f"No draft token was accepted. {cure}")
    share = f"{counters.accepted:g} of {counters.verified:g}"
    return Finding("drafts", "ok", f"{share} draft tokens were accepted.")


async def _prometheus(client: httpx.AsyncClient, url: str, model: str, wait: float) -> Finding:
    series = None

    async def scraped() -> bool:
        nonlocal series
        query = {"query": "draftgate_decode_tokens_total > 0"}
        series = (await client.get(f"{url}/api/v1/query", params=query)).json()["data"]["result"]
        return any(one["metric"]["model"] == model for one in series)

    if await _eventually(scraped, wait):
        return Finding("prometheus", "ok", "It has counted the gateway's tokens.")
    if series is None:
        return Finding("prometheus", "failed", "It answers no query. Check the URL and its log.")
    return Finding("prometheus", "failed", "It has no tokens of this model. See its /targets page.")


async def _grafana(client: httpx.AsyncClient, url: str, wait: float) -> Finding:
    status = None

    async def answers() -> bool:
        nonlocal status
        status = (await client.get(f"{url}/api/dashboards/uid/draftgate")).status_code
        return status in (httpx.codes.OK, httpx.codes.UNAUTHORIZED)

    if not await _eventually(answers, wait):
        return Finding("grafana", "failed", "It serves no dashboard. Check the URL and its log.")
    if status == httpx.codes.OK:
        return Finding("grafana", "ok", "It serves the dashboard.")
    return Finding("grafana", "note", "It needs a login, so the dashboard was not looked at.")
