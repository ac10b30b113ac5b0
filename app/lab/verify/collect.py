"""Put the trials to one server, and keep what it answered."""

import asyncio
import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from ..client.counters import Counters
from ..client.endpoint import Endpoint
from ..client.load import Load
from ..client.stream import describe_error, describe_refusal
from ..launch.launcher import Gateway
from .cases import BATCHED, ON_AUTO, PREDICTED, PREDICTED_ON_AUTO, Trial
from .predictions import with_predictions

logger = logging.getLogger(__name__)

# How many alternatives to ask for at each position: the first that the server allows.
_ALTERNATIVES = (20, 5, 2)
# Deep enough to verify several positions in a step. `auto` might not draft at all.
_PINNED_TOKENS = 3
# The counts by source are fetched from the engine twice a second.
_SOURCES_LAG_SECONDS = 0.7
_BUSY = (httpx.codes.TOO_MANY_REQUESTS, httpx.codes.GATEWAY_TIMEOUT)


@dataclass(frozen=True)
class Token:
    text: str
    logprob: float
    # The likeliest first.
    top: Sequence[tuple[str, float]]

    @property
    def rank(self) -> int:
        """Tied tokens get ranks of their own. In bfloat16, a tie may be on one side only."""
        mine = (-self.logprob, self.text)
        return sum((-logprob, text) < mine for text, logprob in self.top if text != self.text)


@dataclass(frozen=True)
class Answer:
    text: str
    # None from a server that gives no logprobs.
    tokens: Sequence[Token] | None
    cut_short: bool = False

    @property
    def written(self) -> str:
        """A tool call or unfinished reasoning is not in the text, but is in the tokens."""
        return self.text or "".join(token.text for token in self.tokens or ())


class Unanswered(Exception):
    def __init__(self, reason: str, *, busy: bool = False) -> None:
        """`busy` is for a failure that says nothing about the drafter."""
        super().__init__(reason)
        self.busy = busy


@dataclass(frozen=True)
class Recording:
    answers: Sequence[Answer]
    counters: Counters | None = None
    failure: Unanswered | None = None
    # Since the server started, because an earlier error has turned the lookup off as well.
    lookup_errors: float = 0


Record = dict[str, Recording]


async def record(endpoint: Endpoint, model: str, trials: Mapping[str, Trial], side: str) -> Record:
    recordings: Record = {}
    looking = any(trial.predicts for trial in trials.values())
    greedy: dict[str, str] = {}
    alternatives = await _most_alternatives(endpoint, model, next(iter(trials.values())))
    for number, (name, trial) in enumerate(trials.items(), 1):
        logger.info("Verifying, %s, %d of %d: %s.", side, number, len(trials), name)
        before = await endpoint.counters()
        try:
            asked = with_predictions(trial, greedy) if trial.predicts else trial
            answers = await _answers(endpoint, model, asked, alternatives)
        except Unanswered as failure:
            recordings[name] = Recording([], failure=failure)
            continue
        if trial.name == BATCHED:
            greedy = {p.where: a.written for p, a in zip(trial.prompts, answers, strict=True)}
        if looking:
            await asyncio.sleep(_SOURCES_LAG_SECONDS)
        after = await endpoint.counters()
        counters = after - before if before and after else None
        recordings[name] = Recording(answers, counters, None, after.lookup_errors if after else 0)
    return recordings


async def record_reference(endpoint: Endpoint, model: str, trials: Mapping[str, Trial]) -> Record:
    asked = {name: trial for name, trial in trials.items() if not trial.predicts}
    return await record(endpoint, model, asked, "the reference")


async def record_drafting(gateway: Gateway, trials: Mapping[str, Trial], auto: bool) -> Record:
    """`record`, for a gateway of our own. With `auto`, it needs the admin route."""
    ask = gateway.endpoint, gateway.model
    if not auto or not (state := await gateway.speculation())["choices"]:
        return await record(*ask, trials, "with the drafter")
    on_auto = {ON_AUTO: trials[BATCHED]}
    if PREDICTED in trials:  # Only `auto` lets the drafter rest while the lookup drafts.
        on_auto[PREDICTED_ON_AUTO] = trials[PREDICTED]
    moving = await record(*ask, on_auto, "with the drafter")
    await gateway.speculation(pin=min(_PINNED_TOKENS, state["max_speculative_tokens"]))
    return moving | await record(*ask, trials, "with the drafter")


async def _most_alternatives(endpoint: Endpoint, model: str, trial: Trial) -> int:
    short = dataclasses.replace(trial, prompts=trial.prompts[:1], max_tokens=1)
    for count in _ALTERNATIVES:
        try:
            await _answers(endpoint, model, short, count)
        except Unanswered:
            continue
        return count
    return 0


async def _answers(endpoint: Endpoint, model: str, trial: Trial, alternatives: int) -> list[Answer]:
    load = Load.of(model, trial.prompts, trial.max_tokens, chat=trial.chat)
    more = dict(trial.sampling)
    if alternatives and trial.chat:
        more |= {"logprobs": True, "top_logprobs": alternatives}
    elif alternatives:
        more |= {"logprobs": alternatives}
    waiting = enumerate(load.bodies(len(trial.prompts)))
    answers: dict[int, Answer] = {}
    failures: list[Unanswered] = []

    async def work() -> None:
        async with endpoint.client() as client:
            for number, body in waiting:
                if failures:
                    return
                try:
                    answers[number] = await _ask(client, endpoint.url + load.route, body | more)
                except Unanswered as failure:
                    failures.append(failure)

    await asyncio.gather(*(work() for _ in range(min(trial.concurrency, len(trial.prompts)))))
    if failures:
        raise failures[0]
    return [answers[number] for number in sorted(answers)]


async def _ask(client: httpx.AsyncClient, url: str, body: dict[str, Any]) -> Answer:
    headers = {"Content-Type": "application/json"}
    try:
        response = await client.post(url, content=json.dumps(body), headers=headers)
    except httpx.HTTPError as error:
        busy = isinstance(error, httpx.TimeoutException)
        raise Unanswered(describe_error(error), busy=busy) from error
    if response.status_code != httpx.codes.OK:
        busy = response.status_code in _BUSY or "retry-after" in response.headers
        raise Unanswered(describe_refusal(response), busy=busy)
    try:
        choice = response.json()["choices"][0]
        text = choice["message"].get("content") if "message" in choice else choice["text"]
        tokens = _tokens(choice.get("logprobs") or {})
        return Answer(str(text or ""), tokens, choice.get("finish_reason") == "length")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Unanswered("the answer is not in OpenAI's format") from error


def _tokens(logprobs: Mapping[str, Any]) -> list[Token] | None:
    if content := logprobs.get("content"):
        rows = [
            (
                one["token"],
                one["logprob"],
                [(t["token"], t["logprob"]) for t in one["top_logprobs"]],
            )
            for one in content
        ]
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
