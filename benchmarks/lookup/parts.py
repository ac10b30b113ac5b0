"""The parts of `make benchmark` that run the lookup with no engine."""

import argparse
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice
from pathlib import Path

from app.speculation.lookup.draft import TEXTS, common_prefix_length
from app.speculation.lookup.planning.match_acceptance import NEVER
from app.speculation.lookup.search import Search
from app.speculation.lookup.texts import AnswerRing, IndexedText, SharedText
from benchmarks.lookup.recorded import conversations_in, recorded
from benchmarks.lookup.simulator import (
    V1,
    V2_ASYNC,
    KnownAnswer,
    LookupSimulator,
    ServedTotals,
    gpu_like,
)
from benchmarks.serving.report import table
from testkit.servers import describe_hardware

# For each mode: the requests' scope, and the least speed-up over the best single source.
_MODES = {"request": (0, 1.12), "shared": (1, 1.2)}
_CONTEXTS = (3_000, 30_000)

Waves = Sequence[Sequence[KnownAnswer]]


def replay(args: argparse.Namespace, folder: Path) -> bool:
    if not (requests := _requests(args, folder)):
        return True
    lines, met = [], True
    model = max(_drafter_alone(requests, k) for k in range(1, 9))
    lines.append(("The drafter alone, at its best K", f"{model:.2f}", ""))
    for mode, (scope, target) in _MODES.items():
        scoped = [replace(request, scope=scope) for request in requests]
        alone = max(_lookup_alone(scoped, width) for width in (7, 15, 31))
        lines.append((f"The lookup alone, `{mode}`, at its best width", f"{alone:.2f}", ""))
        waves = [[request] for request in scoped]
        speed = LookupSimulator(V2_ASYNC, gpu_like).serve(waves).speed
        met &= (gain := speed / max(model, alone)) >= target
        lines.append((f"Both, `{mode}`", f"{speed:.2f}", f"{gain:.2f}"))
    tokens = sum(len(request.answer) for request in requests)
    print(f"Simulated: {len(requests)} answers, {tokens} tokens\n")
    print(table(("Drafts", "Speed-up", "÷ the best single source"), lines), end="\n\n")
    return met


def own_time(args: argparse.Namespace, folder: Path) -> bool:
    """Time the V1 scheduler's work for the lookup and for K. The simulator's is included."""
    if not (requests := _requests(args, folder)):
        return True
    filler = list(chain.from_iterable(request.prompt for request in requests[::8]))
    lines, times = [], []
    for length in _CONTEXTS:
        before = list(islice(cycle(filler), length))
        waves = [[replace(r, prompt=[*before, *r.prompt][-length:])] for r in requests]
        steps = _serve(waves).steps + len(waves)
        indexing, whole = _seconds(_index, waves), _seconds(_serve, waves)
        times.append((whole - indexing) / steps)
        lines.append(
            (str(length), f"{1000 * times[-1]:.2f}", f"{1000 * indexing / len(waves):.2f}")
        )
    head = ("Tokens of context", "ms a step", "ms once, to index the prompt")
    print(f"{describe_hardware()}\n\n{table(head, lines)}\n")
    return max(times) < 1.25 * min(times)


def _requests(args: argparse.Namespace, folder: Path) -> list[KnownAnswer]:
    path = conversations_in(args.data)
    return recorded(path, folder / "recorded.json") if path else []


def _index(waves: Waves) -> None:
    for (request,) in waves:
        IndexedText(request.prompt)


def _serve(waves: Waves) -> ServedTotals:
    return LookupSimulator(V1, gpu_like, (31,)).serve(waves)


def _seconds(work: Callable[[Waves], object], waves: Waves) -> float:
    return min(timeit.repeat(lambda: work(waves), number=1, repeat=3))


def _drafter_alone(requests: Sequence[KnownAnswer], k: int) -> float:
    totals = ServedTotals()
    for request in requests:
        done = 1
        while done < len(request.answer):
            done += 1 + common_prefix_length(
                request.guesses[done : done + k], request.answer[done:]
            )
            totals.seconds += gpu_like(k, k)
        totals.tokens += len(request.answer) - 1
    return totals.speed


def _lookup_alone(requests: Sequence[KnownAnswer], width: int) -> float:
    """The speed of a lookup that is charged only for the tokens that it finds."""
    totals, answers = ServedTotals(), AnswerRing()
    for request in requests:
        shared = SharedText(answers, request.scope) if request.scope else None
        search, done = Search([*request.prompt, request.answer[0]], (), shared), 1
        while done < len(request.answer):
            draft = search.draft((), width, [NEVER for _ in TEXTS]).tokens
            given = request.answer[
                done : done + 1 + common_prefix_length(draft, request.answer[done:])
            ]
            search.extend(given)
            done += len(given)
            totals.seconds += gpu_like(len(draft), 0)
        answers.add(request.answer, request.scope)
        totals.tokens += len(request.answer) - 1
    return totals.speed
