"""Send the cases to one server, and keep what it answered."""

import asyncio
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import httpx

from ...config import Deployment
from ...config.export import with_drafter
from ...errors import DraftgateError
from ...workloads import Prompt
from ..client.context_filter import fitting
from ..client.counters import Counters
from ..client.endpoint import Endpoint
from ..client.spec import LoadSpec, route_of
from ..client.stream import describe_error, describe_refusal, with_hint
from ..launch.launcher import Gateway
from .cases import (
    BATCHED,
    ON_AUTO,
    PREDICTED,
    PREDICTED_ON_AUTO,
    WITH_OPTIONS,
    Case,
    VerifyOptions,
    cases_for,
    comparable,
    with_predictions,
)
from .sampling_options import VERSE_REST, VERSE_START, with_token_ids

logger = logging.getLogger(__name__)

# The first of these counts that the server allows is asked for at each position.
_TOP_LOGPROBS = (20, 5, 2)
# K is pinned, since `auto` might not draft at all. At 3, a step verifies several positions.
_PINNED_K = 3
# The gateway fetches its counts by source from the engine only twice a second.
_SOURCES_LAG_SECONDS = 0.7
_BUSY = (httpx.codes.TOO_MANY_REQUESTS, httpx.codes.GATEWAY_TIMEOUT)


@dataclass(frozen=True)
class Token:
    text: str
    logprob: float
    # The top logprobs at this position, with the likeliest token first.
    top: Sequence[tuple[str, float]]

    @property
    def rank(self) -> int:
        """Tied tokens get different ranks, because in bfloat16 only one server may have the tie."""
        mine = (-self.logprob, self.text)
        return sum((-logprob, text) < mine for text, logprob in self.top if text != self.text)


@dataclass(frozen=True)
class Completion:
    text: str
    # This is None if the server gives no logprobs.
    tokens: Sequence[Token] | None
    cut_short: bool = False
    # Reasoning and tool calls, which are not in the text.
    parsed: str = ""

    @property
    def written(self) -> str:
        """A tool call or unfinished reasoning is not in the text, but is in the tokens."""
        return self.text or "".join(token.text for token in self.tokens or ())


# This stands for the answer to a sampling option that the server does not support.
REFUSED = Completion("", None)


class Unanswered(Exception):
    def __init__(self, reason: str, *, busy: bool = False, refused: bool = False) -> None:
        """A `busy` server says nothing about its drafter. A `refused` request got HTTP 400."""
        super().__init__(reason)
        self.busy, self.refused = busy, refused


@dataclass(frozen=True)
class CaseResult:
    answers: Sequence[Completion]
    counters: Counters | None = None
    failure: Unanswered | None = None
    # Counted since the server started, because an earlier error also leaves the lookup off.
    lookup_errors: float = 0


CaseResults = dict[str, CaseResult]


async def prepare_cases(
    endpoint: Endpoint, model: str, prompts: Sequence[Prompt], options: VerifyOptions
) -> tuple[dict[str, Case], list[str]]:
    """Return the cases, and the places of the prompts that are too long for this server."""
    tokens = options.max_tokens
    fitted = await fitting(endpoint, model, prompts, options.requests, tokens, options.chat)
    whole = await with_history(endpoint, model, fitted.prompts, tokens)
    return cases_for(whole, options), fitted.too_long


async def collect(
    endpoint: Endpoint, model: str, cases: Mapping[str, Case], label: str
) -> CaseResults:
    results: CaseResults = {}
    has_lookup = any(case.predicts for case in cases.values())
    greedy: dict[str, str] = {}
    top_logprobs = await _max_top_logprobs(endpoint, model, next(iter(cases.values())))
    for number, (name, case) in enumerate(cases.items(), 1):
        logger.info("Verifying, %s, %d of %d: %s.", label, number, len(cases), name)
        before = await endpoint.counters()
        try:
            asked = with_predictions(case, greedy) if case.predicts else case
            ask = _answers_with_options if name == WITH_OPTIONS else _answers
            answers = await ask(endpoint, model, asked, top_logprobs)
        except Unanswered as failure:
            results[name] = CaseResult([], failure=failure)
            continue
        if case.name == BATCHED:
            greedy = {p.where: a.written for p, a in zip(case.prompts, answers, strict=True)}
        if has_lookup:
            await asyncio.sleep(_SOURCES_LAG_SECONDS)
        after = await endpoint.counters()
        counters = after - before if before and after else None
        results[name] = CaseResult(answers, counters, None, after.lookup_errors if after else 0)
    return results


async def collect_reference(
    endpoint: Endpoint, model: str, cases: Mapping[str, Case]
) -> CaseResults:
    asked = {name: case for name, case in cases.items() if not case.predicts}
    return await collect(endpoint, model, asked, "the reference")


def with_stated_lookup(deployment: Deployment) -> Deployment:
    """`collect_drafting` pins K, which would turn off a lookup that is on only by default."""
    return with_drafter(deployment, lookup=deployment.drafter.lookup or "request")


async def collect_drafting(gateway: Gateway, cases: Mapping[str, Case], auto: bool) -> CaseResults:
    """Collect from a gateway that we started. With `auto`, run the greedy batch, then pin K."""
    ask = gateway.endpoint, gateway.model
    if not auto or not (state := await gateway.speculation())["choices"]:
        return await collect(*ask, cases, "with the drafter")
    on_auto = {ON_AUTO: cases[BATCHED]}
    if PREDICTED in cases:  # Only `auto` skips the drafter while the lookup drafts.
        on_auto[PREDICTED_ON_AUTO] = cases[PREDICTED]
    unpinned = await collect(*ask, on_auto, "with the drafter")
    await gateway.speculation(pin=min(_PINNED_K, state["max_speculative_tokens"]))
    return unpinned | await collect(*ask, cases, "with the drafter")


async def with_history(
    endpoint: Endpoint, model: str, prompts: Sequence[Prompt], max_tokens: int
) -> list[Prompt]:
    """Give each turn that `follows` the turns before it, with this server's greedy answers.

    Both servers then get the same prompts, even where their earlier answers would differ at a tie.
    """
    whole: list[Prompt] = []
    for prompt in prompts:
        if prompt.follows and whole:
            case = Case("earlier turn", [comparable(whole[-1])], 1, max_tokens, chat=True)
            try:
                (answer,) = await _answers(endpoint, model, case, 0)
            except Unanswered as failure:
                raise DraftgateError(f"{whole[-1].where} was not answered: {failure}.") from failure
            history = [*whole[-1].messages, {"role": "assistant", "content": answer.text}]
            prompt = replace(prompt, messages=history + prompt.messages, follows=False)
        whole.append(prompt)
    return whole


async def _answers_with_options(
    endpoint: Endpoint, model: str, case: Case, top_logprobs: int
) -> list[Completion]:
    """Return an answer for each prompt, with `REFUSED` for any that the server cannot take."""
    ids = await _verse_ids(endpoint, model)
    prompts = [with_token_ids(prompt, ids) for prompt in case.prompts]
    sent = replace(case, prompts=list(filter(None, prompts)))
    answers = iter(await _answers(endpoint, model, sent, top_logprobs))
    return [next(answers) if prompt else REFUSED for prompt in prompts]


async def _verse_ids(endpoint: Endpoint, model: str) -> list[int] | None:
    """Return the token ids of `VERSE_REST`, or None if the server has no /tokenize."""

    async def tokenized(text: str) -> list[int]:
        body = {"model": model, "prompt": text}
        return list((await client.post(f"{endpoint.root}/tokenize", json=body)).json()["tokens"])

    async with endpoint.client() as client:
        try:
            return (await tokenized(VERSE_START + VERSE_REST))[len(await tokenized(VERSE_START)) :]
        except (httpx.HTTPError, ValueError, LookupError, TypeError):
            return None


async def _max_top_logprobs(endpoint: Endpoint, model: str, case: Case) -> int:
    short = replace(case, prompts=case.prompts[:1], max_tokens=1)
    for count in _TOP_LOGPROBS:
        try:
            await _answers(endpoint, model, short, count)
        except Unanswered:
            continue
        return count
    return 0


async def _answers(
    endpoint: Endpoint, model: str, case: Case, top_logprobs: int
) -> list[Completion]:
    load = LoadSpec(model, case.prompts, case.max_tokens, chat=case.chat)
    waiting = enumerate(load.bodies(len(case.prompts)))
    answers: dict[int, Completion] = {}
    failures: list[Unanswered] = []

    async def work() -> None:
        async with endpoint.client() as client:
            for number, body in waiting:
                if failures:
                    return
                body.update(case.sampling)
                if top_logprobs and "messages" in body:
                    body.update(logprobs=True, top_logprobs=top_logprobs)
                elif top_logprobs:
                    body.update(logprobs=top_logprobs)
                try:
                    answers[number] = await _ask(client, endpoint.url + route_of(body), body)
                except Unanswered as failure:
                    if failure.refused and case.name == WITH_OPTIONS:
                        answers[number] = REFUSED
                    else:
                        failures.append(failure)

    await asyncio.gather(*(work() for _ in range(min(case.concurrency, len(case.prompts)))))
    if failures:
        raise failures[0]
    return [answers[number] for number in sorted(answers)]


async def _ask(client: httpx.AsyncClient, url: str, body: dict[str, Any]) -> Completion:
    headers = {"Content-Type": "application/json"}
    try:
        response = await client.post(url, content=json.dumps(body), headers=headers)
    except httpx.HTTPError as error:
        busy = isinstance(error, httpx.TimeoutException)
        raise Unanswered(describe_error(error), busy=busy) from error
    if response.status_code != httpx.codes.OK:
        busy = response.status_code in _BUSY or "retry-after" in response.headers
        refused = response.status_code == httpx.codes.BAD_REQUEST
        raise Unanswered(with_hint(describe_refusal(response)), busy=busy, refused=refused)
    try:
        choice = response.json()["choices"][0]
        text = choice["message"].get("content") if "message" in choice else choice["text"]
        tokens = _tokens(choice.get("logprobs") or {})
        cut_short = choice.get("finish_reason") == "length"
        return Completion(str(text or ""), tokens, cut_short, _parsed(choice.get("message") or {}))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Unanswered("the answer is not in OpenAI's format") from error


def _parsed(message: Mapping[str, Any]) -> str:
    """Join the reasoning and the tool calls, without the calls' ids, which are random."""
    calls = (call["function"] for call in message.get("tool_calls") or ())
    reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
    return "".join([reasoning, *(f"{call['name']}({call['arguments']})" for call in calls)])


def _tokens(logprobs: Mapping[str, Any]) -> list[Token] | None:
    if content := logprobs.get("content"):
        pair: Callable[[Any], tuple[str, float]] = itemgetter("token", "logprob")
        rows = [(*pair(one), list(map(pair, one["top_logprobs"]))) for one in content]
    elif logprobs.get("tokens"):
        tops = (list(top.items()) for top in logprobs["top_logprobs"])
        rows = list(zip(logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True))
    else:
        return None
    if any(len(top) < 2 for _, _, top in rows[:1]):
        return None
    return [
        Token(str(text), float(logprob), sorted(top, key=lambda pair: -pair[1]))
        for text, logprob, top in rows
    ]
