"""`auto` beside `vllm serve` at each fixed K, on the SmolLM2 pair.

Only two servers fit in memory, so each rival meets a gateway of its own. That gateway starts cold,
and the two take each load in turn. Both have the same matrix product, so that only K differs.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice, zip_longest
from pathlib import Path
from statistics import mean

import httpx
from prometheus_client.parser import text_string_to_metric_families

from app import machine
from app.errors import DraftgateError
from app.lab.endpoint import Endpoint
from app.lab.load import Load, run_load
from app.lab.results import Run
from app.lab.stream import Sample
from app.lab.workloads import Conversation, load_workload
from benchmarks.measure import in_turn, pair_setup
from benchmarks.process import Server
from benchmarks.sides import GATEWAY_DRAFTING, PEER, PEER_DRAFTING, Setup, same_product
from scripts import models

NO_DRAFTER, TABLE, AUTO = "no drafter", "table by batch size", "auto"
FIXED = {f"K={tokens}": tokens for tokens in (1, 2, 4, 6)}
RIVALS = (NO_DRAFTER, *FIXED)
# Requests at once, and the kind of text. The first four are the day.
PHASES = ((1, "chat"), (64, "code"), (1, "code"), (64, "chat"), (16, "chat"), (16, "code"))
DAY = PHASES[:4]
LEVELS = sorted({at_once for at_once, _ in PHASES})
_PUBLIC = {"chat": "gsm8k.jsonl", "code": "humaneval.jsonl"}
_ALONE = 4  # Requests in a phase of one at a time.
_ADMIN_KEY = "benchmark-admin-key"
_WARM_UP = [[{"role": "user", "content": "Tell me a story."}]]


@dataclass(frozen=True)
class Result:
    """One phase of one meeting."""

    rival: str
    at_once: int
    text: str
    theirs: float
    ours: float
    steps_by_k: list[float]


@dataclass(frozen=True)
class Estimate:
    at_once: int
    estimated: float
    measured: float


class Contest:
    def __init__(self, folder: Path, data: Path, max_tokens: int, waves: int) -> None:
        self._folder, self._max_tokens, self._waves = folder, max_tokens, waves
        # Room for 64 requests, so that none is preempted.
        cache = f"--kv-cache-memory-bytes={4 * machine.GIB}"
        self._setup = replace(pair_setup(), flags=["--dtype=bfloat16", "--enforce-eager", cache])
        self._prompts: dict[str, list[Conversation]] = {}
        for text, name in _PUBLIC.items():
            public = data / "workloads" / name
            lists = [load_workload(text), load_workload(str(public)) if public.exists() else []]
            self._prompts[text] = list(filter(None, chain(*zip_longest(*lists))))
        for name in (self._setup.model, self._setup.drafter):
            models.download(name)

    def meet(
        self, rival: str, levels: Collection[int], table: Sequence[Sequence[int]] = ()
    ) -> Iterator[Result]:
        flags = [*self._setup.flags, *same_product()]
        setup = replace(self._setup, tokens=FIXED.get(rival, 0), flags=flags)
        if table:
            option = f"-sc.num_speculative_tokens_per_batch_size={json.dumps(table)}"
            setup = replace(setup, flags=[*setup.flags, option], tokens=max(r[2] for r in table))
        folder = self._folder / rival.replace(" ", "-")
        folder.mkdir(exist_ok=True)
        with contextlib.ExitStack() as stack:
            peer = PEER_DRAFTING if setup.tokens else PEER
            theirs = stack.enter_context(setup.launch(peer, folder))
            ours = stack.enter_context(self._gateway().launch(GATEWAY_DRAFTING, folder))
            for server in (theirs, ours):
                server.wait_for("/ready")
            self._run(theirs, _WARM_UP, 8)  # The gateway warms itself up, and learns nothing by it.
            prompts = {text: cycle(some) for text, some in self._prompts.items()}
            # Half of the rivals go first in the first phase.
            turn = (*RIVALS, TABLE).index(rival)
            for at_once, text in DAY if table else PHASES:
                if at_once not in levels:
                    continue
                before = _counters(ours)
                runs: dict[str, list[Run]] = {theirs.url: [], ours.url: []}
                for batch in self._batches(prompts[text], at_once):
                    for server in in_turn([theirs, ours], turn):
                        runs[server.url].append(self._run(server, batch, at_once=at_once))
                    turn += 1
                steps = _since(before, ours)["draftgate_steps_total"]
                speeds = [_speed(runs[server.url]) for server in (theirs, ours)]
                yield Result(rival, at_once, text, speeds[0], speeds[1], steps)

    def estimates(self) -> Iterator[Estimate]:
        """One cold gateway, at `auto` and pinned to K=0 in turn. Prefill is left out of both."""
        setup = self._gateway()
        setup = replace(setup, variables={"DRAFTGATE_ADMIN_KEY": _ADMIN_KEY})
        prompts = cycle(chain(*zip(*self._prompts.values(), strict=False)))
        with setup.start(GATEWAY_DRAFTING, self._folder) as server:
            for at_once, turns in ((1, 8), (4, 4), (16, 2)):
                times: dict[int | str, float] = {AUTO: 0, 0: 0}
                seconds = at_zero = 0.0
                for turn in range(turns * self._waves):
                    batch = list(islice(prompts, at_once))
                    for tokens in in_turn(list(times), turn):
                        _pin(server, tokens)
                        before = _counters(server)
                        times[tokens] += decode_time(
                            self._run(server, batch, at_once=at_once).samples
                        )
                        if tokens == AUTO:
                            grown = _since(before, server)
                            seconds += grown["draftgate_estimated_seconds_total"][0]
                            at_zero += grown["draftgate_baseline_seconds_total"][0]
                yield Estimate(at_once, at_zero / seconds if seconds else 0, times[0] / times[AUTO])

    def _gateway(self) -> Setup:
        return replace(self._setup, tokens=AUTO)

    def _batches(
        self, prompts: Iterator[Conversation], at_once: int
    ) -> Iterator[list[Conversation]]:
        """What a server takes in one turn."""
        if at_once == 1:
            yield from ([next(prompts)] for _ in range(_ALONE * self._waves))
        else:
            yield list(islice(prompts, at_once * self._waves))

    def _run(
        self, server: Server, prompts: Sequence[Conversation], tokens: int = 0, at_once: int = 1
    ) -> Run:
        load = Load(self._setup.model, prompts, tokens or self._max_tokens)
        run = asyncio.run(run_load(Endpoint(server.url), load, len(prompts), at_once))
        if run.failures:
            raise DraftgateError(f"A request failed: {run.failures[0]}. See {server.log}.")
        return run


def decode_time(wave: Sequence[Sample]) -> float:
    """Seconds a token, of the requests that began last. The others waited through a prefill."""
    last = max(sample.first_token_seconds for sample in wave)
    late = (sample for sample in wave if sample.first_token_seconds > 0.95 * last)
    return mean(filter(None, (sample.seconds_per_token for sample in late)))


def _speed(runs: Sequence[Run]) -> float:
    return sum(run.tokens for run in runs) / sum(run.seconds for run in runs)


def _pin(server: Server, tokens: int | str) -> None:
    body, headers = {"num_speculative_tokens": tokens}, {"x-api-key": _ADMIN_KEY}
    httpx.put(f"{server.url}/admin/speculation", json=body, headers=headers).raise_for_status()


def _counters(server: Server) -> dict[str, list[float]]:
    time.sleep(0.6)  # The gateway fetches those of K twice a second.
    values: dict[str, list[float]] = {}
    for family in text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text):
        for sample in family.samples:
            if sample.name.startswith("draftgate_") and "route" not in sample.labels:
                values.setdefault(sample.name, []).append(sample.value)
    return values


def _since(before: dict[str, list[float]], server: Server) -> dict[str, list[float]]:
    after = _counters(server)
    return {
        name: [b - a for a, b in zip(old, after[name], strict=True)] for name, old in before.items()
    }
