"""Have the target answer the requests that wait, in large batches, until their time is up."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import httpx

from drafters import releases

from ..config import Deployment
from ..config.export import with_engine, without_drafter
from ..errors import DraftgateError
from ..measure.client.spec import route_of
from ..measure.client.stream import describe_error, describe_refusal, events_of
from ..measure.launch.launcher import Gateway, Launcher
from ..measure.tune.schedule import as_time
from ..utils.text import printable
from .collect import DUPLICATE, NO_ANSWER
from .folder import Budget, Record, TrainingFolder
from .requests import DEFAULT_ANSWER_TOKENS, Request, Requests

logger = logging.getLogger(__name__)

_IN_FLIGHT_CPU, _IN_FLIGHT_GPU = 48, 256
# If all prompts were prefilled in one step, a CPU would take so long that it counted as hung.
_STEP_TOKENS_CPU = 512
# Answers are streamed, so that those unfinished at the deadline are kept. Large chunks cost less.
_STREAM_INTERVAL = 16
_SAVE_SECONDS, _REPORT_SECONDS = 5, 30


@dataclass
class _Answer:
    prompt: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    text: str = ""


class Generation:
    def __init__(
        self, requests: Requests, record: Record, budget: Budget, save: Callable[[], None]
    ) -> None:
        self._requests, self._record, self._budget = requests, record, budget
        self._save_record = save
        self._tokens = 0
        self._refusal: str | None = None

    async def run(self, deployment: Deployment, launcher: Launcher, folder: TrainingFolder) -> None:
        if self._seconds_left() <= 0:
            return
        gpu = releases.installed_platform() in ("rocm", "cuda")
        in_flight = _IN_FLIGHT_GPU if gpu else _IN_FLIGHT_CPU
        for option in ("max_num_seqs", "max_num_queued_reqs"):
            in_flight = min(in_flight, int(deployment.engine.get(option) or in_flight))
        plain = with_engine(without_drafter(deployment), {"stream_interval": _STREAM_INTERVAL})
        if not gpu:
            plain = with_engine(plain, {"max_num_batched_tokens": _STEP_TOKENS_CPU} | plain.engine)
        waiting = self._requests.count_waiting()
        logger.info("Starting the target, to answer %s requests.", f"{waiting:,}")
        async with contextlib.AsyncExitStack() as stack:
            starting = launcher.serving(plain, folder.next_log("answers"), admin=False)
            try:
                async with asyncio.timeout(self._budget.left):
                    gateway = await stack.enter_async_context(starting)
            except TimeoutError as error:
                raise DraftgateError(
                    "The budget ran out while the target started. "
                    "Run the command with a larger --budget."
                ) from error
            await self._answer_all(gateway, in_flight)

    def _seconds_left(self) -> float:
        """Training a head runs the target over every answer again, so it is left more time."""
        share = 1 / 2 if self._record.options.method == "draft-model" else 1 / 3
        spent = self._record.generation_seconds
        return share * (self._budget.left + spent) - spent

    async def _answer_all(self, gateway: Gateway, in_flight: int) -> None:
        async with gateway.endpoint.client() as client:
            (model, *_) = (await client.get(f"{gateway.endpoint.url}/models")).json()["data"]
        length = min(DEFAULT_ANSWER_TOKENS, model["max_model_len"] // 2)
        waiting, began = self._requests.waiting(), time.monotonic()
        before, reported = self._record.generation_seconds, 0
        tasks = [
            asyncio.create_task(self._client(gateway, waiting, length)) for _ in range(in_flight)
        ]
        clients = asyncio.gather(*tasks)
        try:
            while not clients.done() and (left := self._seconds_left()) > 0:
                await asyncio.wait([clients], timeout=min(left, _SAVE_SECONDS))
                seconds = time.monotonic() - began
                self._record.generation_seconds = before + seconds
                self._save()
                if seconds // _REPORT_SECONDS > reported:
                    reported += 1
                    logger.info(
                        "Answers: %s, at %.0f tokens/s. Up to %s more.",
                        f"{self._record.generated:,}",
                        self._tokens / seconds,
                        as_time(self._seconds_left()),
                    )
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self._save()
            with contextlib.suppress(asyncio.CancelledError):
                await clients
        if self._refusal:
            logger.warning("The first refusal was at %s.", printable(self._refusal))

    async def _client(self, gateway: Gateway, waiting: Iterator[Request], length: int) -> None:
        async with gateway.endpoint.client() as client:
            for request in waiting:
                load = self._requests.load(request.turns, length)
                history: list[dict[str, Any]] = []
                for place, turn in enumerate(request.turns):
                    body, answer = load.body(place, history) | {"model": gateway.model}, _Answer()
                    try:
                        refusal = await self._ask(gateway, client, body, answer)
                    except asyncio.CancelledError:
                        if len(answer.tokens) > 1:
                            self._keep(request, answer)
                        raise
                    if refusal and not await gateway.is_ready():
                        raise gateway.failed(f"The target failed: {refusal}.")
                    if refusal:
                        self._refusal = self._refusal or f"{turn.where}: {refusal}"
                        self._record.leave_out("requests that the target refused", turn)
                        self._requests.settle(request)
                        break
                    self._keep(request, answer)
                    said = {"role": "assistant", "content": answer.text}
                    history = [*body.get("messages", ()), said]

    async def _ask(
        self, gateway: Gateway, client: httpx.AsyncClient, body: dict[str, Any], answer: _Answer
    ) -> str | None:
        """Fill `answer` in, or return why the request was refused."""
        body = body | {"n": 1, "stream": True, "return_token_ids": True}
        url = gateway.endpoint.url + route_of(body)
        try:
            # It has no timeout, as it may wait behind all the others. The deadline cancels it.
            async with client.stream("POST", url, json=body, timeout=None) as response:
                if response.is_error:
                    await response.aread()
                    return describe_refusal(response)
                async for event in events_of(response):
                    if event.get("error"):
                        return "an error in the stream"
                    for choice in event.get("choices") or ():
                        prompt = event.get("prompt_token_ids") or choice.get("prompt_token_ids")
                        answer.prompt = prompt or answer.prompt
                        answer.tokens += choice.get("token_ids") or ()
                        answer.text += (choice.get("delta") or {}).get("content") or ""
                        self._tokens += len(choice.get("token_ids") or ())
        except httpx.HTTPError as error:
            raise gateway.failed(f"The target failed: {describe_error(error)}.") from error
        return None

    def _keep(self, request: Request, answer: _Answer) -> None:
        add = self._requests.examples.add
        if len(answer.tokens) < 2:
            self._record.leave_out(NO_ANSWER, request.turns[0])
        elif add(request.conversation, request.number, answer.prompt, answer.tokens):
            self._record.generated += 1
        else:
            self._record.leave_out(DUPLICATE, request.turns[0])
        self._requests.settle(request)

    def _save(self) -> None:
        self._requests.examples.db.commit()
        self._save_record()
