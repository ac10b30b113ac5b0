"""`draftgate smoke`: check that a new gateway answers, drafts, needs a key and is monitored."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

import httpx

from ..errors import DraftgateError
from .bench.results import LoadResult
from .client.endpoint import Endpoint
from .client.load import run_load
from .client.spec import LoadSpec
from .status.learning import awaits_promotion
from .status.snapshot import Snapshot

# Any model can continue this, and any drafter that fits it can guess the continuation.
_WORDS = "red, green, blue, " * 8
_PROMPT = [{"role": "user", "content": f"{_WORDS}red"}]
_TOKENS = 16
_CONCURRENCY = 4
_ENOUGH_DRAFT_TOKENS = 8
_MONITORING_SECONDS = 60
_NO_USABLE_ANSWER = (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError)


@dataclass(frozen=True)
class SmokeCheck:
    name: str
    level: Literal["ok", "failed", "note"]
    message: str


async def smoke(
    gateway: Endpoint, prometheus: str | None, grafana: str | None, wait: float
) -> AsyncIterator[SmokeCheck]:
    async with httpx.AsyncClient(timeout=10) as anonymous:

        async def succeeds(url: str) -> bool:
            return (await anonymous.get(url)).is_success

        if not await _eventually(lambda: succeeds(f"{gateway.root}/ready"), wait):
            raise DraftgateError(
                f"{gateway.root} was not ready within {wait:g} s. "
                "Read the gateway's log, and check --url."
            )
        model = await gateway.find_model(None)
        yield SmokeCheck("ready", "ok", f"It serves {model}.")
        yield await _access(anonymous, gateway)
        chat = await run_load(gateway, LoadSpec.of_messages(model, [_PROMPT], _TOKENS), 1, 1)
        text = LoadSpec.of_messages(model, [_PROMPT], _TOKENS, chat=False, ignore_eos=True)
        batch = await run_load(gateway, text, _CONCURRENCY, _CONCURRENCY)
        yield _answers("chat", chat)
        yield _answers("batch", batch)
        yield _drafts(batch, await _metrics(gateway))
        wait = min(wait, _MONITORING_SECONDS)
        if prometheus:
            yield await _prometheus(anonymous, prometheus.rstrip("/"), model, wait)
        if grafana:
            yield await _grafana(anonymous, grafana.rstrip("/"), wait)


async def _eventually(condition: Callable[[], Awaitable[bool]], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(*_NO_USABLE_ANSWER):
            if await condition():
                return True
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(1)


async def _access(anonymous: httpx.AsyncClient, gateway: Endpoint) -> SmokeCheck:
    if (await anonymous.get(f"{gateway.url}/models")).status_code == httpx.codes.UNAUTHORIZED:
        return SmokeCheck("access", "ok", "A request with no key is refused.")
    return SmokeCheck("access", "note", "No key is needed. Set one before you publish the port.")


def _answers(name: str, run: LoadResult) -> SmokeCheck:
    if run.failures:
        return SmokeCheck(name, "failed", f"A request failed ({run.failures[0]}). Read the log.")
    return SmokeCheck(name, "ok", f"{run.tokens} tokens were streamed in {run.seconds:.1f} s.")


async def _metrics(gateway: Endpoint) -> str:
    with contextlib.suppress(httpx.HTTPError):
        async with gateway.client() as client:
            return (await client.get(f"{gateway.root}/metrics")).text
    return ""


def _drafts(run: LoadResult, metrics: str) -> SmokeCheck:
    counters = run.counters
    if not counters.accepted and (counters.verified or 0) < _ENOUGH_DRAFT_TOKENS:
        why = "That is expected if no drafter is set, or if K is 0 at this load."
        return SmokeCheck("drafts", "note", f"Too few draft tokens were verified to tell. {why}")
    if not counters.accepted and re.search(r'[{,]method="(ngram|suffix)"', metrics):
        why = "That is expected of ngram and suffix when an answer repeats nothing."
        return SmokeCheck("drafts", "note", f"No draft token was accepted. {why}")
    now = Snapshot.parse(metrics)
    if not counters.accepted and now and awaits_promotion(now.gauges, now.counters):
        why = "That is expected of a new head, until --learn promotes a checkpoint."
        return SmokeCheck("drafts", "note", f"No draft token was accepted. {why}")
    if not counters.accepted:
        hint = "Check that the drafter was made for this model, or try another attention backend."
        return SmokeCheck("drafts", "failed", f"No draft token was accepted. {hint}")
    share = f"{counters.accepted:g} of {counters.verified:g}"
    return SmokeCheck("drafts", "ok", f"{share} draft tokens were accepted.")


async def _prometheus(client: httpx.AsyncClient, url: str, model: str, wait: float) -> SmokeCheck:
    series = None

    async def scraped() -> bool:
        nonlocal series
        query = {"query": "draftgate_decode_tokens_total > 0"}
        series = (await client.get(f"{url}/api/v1/query", params=query)).json()["data"]["result"]
        return any(one["metric"]["model"] == model for one in series)

    if await _eventually(scraped, wait):
        return SmokeCheck("prometheus", "ok", "It has counted the gateway's tokens.")
    if series is None:
        return SmokeCheck("prometheus", "failed", "It answers no query. Check the URL and its log.")
    return SmokeCheck(
        "prometheus", "failed", "It has no data of this model. See its /targets page."
    )


async def _grafana(client: httpx.AsyncClient, url: str, wait: float) -> SmokeCheck:
    status = None

    async def answers() -> bool:
        nonlocal status
        status = (await client.get(f"{url}/api/dashboards/uid/draftgate")).status_code
        return status in (httpx.codes.OK, httpx.codes.UNAUTHORIZED)

    if not await _eventually(answers, wait):
        return SmokeCheck("grafana", "failed", "It serves no dashboard. Check the URL and its log.")
    if status == httpx.codes.OK:
        return SmokeCheck("grafana", "ok", "It serves the dashboard.")
    return SmokeCheck("grafana", "note", "It needs a login, so the dashboard was not checked.")
