"""The soak's parts, and the targets that Draftgate is held to. `vllm serve` is only measured."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from statistics import median
from typing import Any

import httpx

from benchmarks.soak import bodies, overload, stalls, stops, teams
from benchmarks.soak.servers import DRAFTERS, MODEL, PROGRAMS, SoakServers
from testkit.fuzz import generated
from testkit.fuzz.answers import SECRET
from testkit.fuzz.mutations import odd_values
from testkit.process import ServerProcess
from testkit.servers import ServerKind, log_of

DRAFTGATE, PEER = PROGRAMS
_STOPS = {DRAFTGATE: 20, PEER: 2}
# How many requests each generator sends for each drafter.
_GENERATORS = {generated.from_openapi: 1000, odd_values: 3000, generated.mixed_batches: 1500}


@dataclass(frozen=True)
class SoakResult:
    program: str
    figures: dict[str, Any]
    misses: list[str]


def _result(program: str, figures: dict[str, Any], targets: dict[str, bool]) -> SoakResult:
    misses = [target for target, met in targets.items() if not met]
    return SoakResult(program, figures, misses if program == DRAFTGATE else [])


def _overload(servers: SoakServers, scale: float) -> Iterator[SoakResult]:
    for program in PROGRAMS:
        with servers.start(program, f"--max-num-queued-reqs={overload.QUEUE}") as server:
            seen = overload.overload(server, math.ceil(10_000 * scale))
        clean = set(seen.outcomes) == {"completed", "refused", "disconnected"}
        targets = {
            "each request completes or is cleanly refused": clean,
            "the running count returns to 0": seen.running_after == 0,
            "memory grows by under 50 MB": seen.growth_mb < 50,
        }
        yield _result(program, asdict(seen), targets)


def _stops(
    stop: Callable[[ServerProcess, int], stops.StopOutcome], servers: SoakServers, scale: float
) -> Iterator[SoakResult]:
    def once(program: str, seed: int) -> stops.StopOutcome:
        with servers.start(program) as server:
            return stop(server, seed)

    for program in PROGRAMS:
        with ThreadPoolExecutor(2) as pool:  # A start keeps one core busy for half a minute.
            seen = list(pool.map(partial(once, program), range(math.ceil(_STOPS[program] * scale))))
        streams = sum((Counter(one.streams) for one in seen), Counter[str]())
        codes = Counter(one.exit_code for one in seen)
        left = [name for one in seen for name in one.leftovers]
        figures: dict[str, Any] = {"streams": dict(streams), "exit_codes": dict(codes)}
        for name in ("probe_seconds", "clients_seconds", "exit_seconds"):
            seconds = [getattr(one, name) for one in seen]
            figures[name] = {"median": round(median(seconds), 2), "most": max(seconds)}
        targets = {"nothing is left behind": not left}
        if stop is stops.terminate:
            targets["no stream is cut"] = set(streams) - {"refused"} == {"completed"}
            targets["the exit code is 0"] = set(codes) == {0}
        else:
            slowest = max(max(one.probe_seconds, one.clients_seconds) for one in seen)
            targets["probes and clients notice within 10 s"] = slowest <= 10
            targets["no client is left without an error"] = not {"cut", "hung"} & set(streams)
            targets["the exit code is 1"] = set(codes) == {1}
        yield _result(program, figures | {"leftovers": left}, targets)


def _generate(servers: SoakServers, scale: float, program: str, drafter: str) -> SoakResult:
    seed, tallies = DRAFTERS.index(drafter), {}
    with servers.start(program, drafter=drafter) as server:
        for send, count in _GENERATORS.items():
            if _healthy(server):
                tallies[send.__name__] = send(server.url, MODEL, math.ceil(count * scale), seed)
        alive = _healthy(server)
        exported = httpx.get(f"{server.url}/metrics", trust_env=False).text if alive else ""
        leaked = SECRET in exported + server.log.read_text(errors="replace")
    faults = [fault for tally in tallies.values() for fault in tally.faults]
    server.log.with_name("faults.txt").write_text("\n".join(faults), errors="backslashreplace")
    figures: dict[str, Any] = {"drafter": drafter}
    figures |= {name: dict(tally.statuses) for name, tally in tallies.items()}
    figures |= {"faults": len(faults), "alive": alive, "prompt_in_log": leaked}
    targets = {
        f"no fault; see {server.log.with_name('faults.txt')}": not faults,
        "the engine survives": alive,
        "no prompt reaches the log or the metrics": not leaked,
    }
    return _result(program, figures, targets)


def _generated(servers: SoakServers, scale: float) -> Iterator[SoakResult]:
    with ProcessPoolExecutor(len(DRAFTERS)) as pool:  # Generating is slower than serving.
        for program in PROGRAMS:
            yield from pool.map(partial(_generate, servers, scale, program), DRAFTERS)


def _healthy(server: ServerProcess) -> bool:
    try:
        return httpx.get(f"{server.url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


def _bodies(servers: SoakServers, _: float) -> Iterator[SoakResult]:
    with servers.start(DRAFTGATE) as gateway, servers.start(PEER) as peer:
        for kind in bodies.KINDS:
            for program, server in zip(PROGRAMS, (gateway, peer), strict=True):
                too_much = program == PEER and kind in bodies.TOO_MUCH_FOR_VLLM
                bodies.cost(server, kind, 100)  # Each route loads code at its first use.
                for size in [bodies.LIMIT // 100] if too_much else bodies.SIZES:
                    seen = bodies.cost(server, kind, size)
                    yield _result(program, asdict(seen), {"no 500": seen.status < 500})


def _beside_bodies(servers: SoakServers, _: float) -> Iterator[SoakResult]:
    with servers.start(DRAFTGATE) as server, ProcessPoolExecutor(1) as sender:
        sender.submit(int).result()  # It forks now, while there is no other thread.
        batches = [(kind, 4) for kind in bodies.KINDS | bodies.WORST_CASES]
        for kind, count in [*batches, ("served, with padding", 20)]:
            rise = bodies.peak_from_now(server)
            with stalls.watched(server) as gaps:
                statuses = sender.submit(stalls.send_at_once, server.url, kind, count).result()
            figures = {"kind": kind, "statuses": dict(statuses), "peak_mb": rise(), **asdict(gaps)}
            targets = _flowing(gaps) | {"no 500": 500 not in statuses}
            yield _result(DRAFTGATE, figures, targets)
        rise = bodies.peak_from_now(server)
        with stalls.stalled_uploads(server, 60) as held, stalls.watched(server) as gaps:
            time.sleep(1)
        figures = {"kind": "60 stalled uploads", "held": held, "peak_mb": rise(), **asdict(gaps)}
        yield _result(
            DRAFTGATE, figures, _flowing(gaps) | {"at most 8 uploads are held": held <= 8}
        )


def _stuck_reader(servers: SoakServers, scale: float) -> Iterator[SoakResult]:
    logs = servers.folder / "stuck-reader"
    logs.mkdir()
    with (
        stalls.reader_that_can_stop(
            log_of(ServerKind(DRAFTGATE, drafts=False), logs)
        ) as stop_reading,
        servers.start(DRAFTGATE, logs=logs) as server,
    ):
        stop_reading()
        with stalls.watched(server, patience=10) as gaps:
            statuses = asyncio.run(stalls.probe_often(server.url, math.ceil(40_000 * scale)))
        exported = httpx.get(f"{server.url}/metrics", trust_env=False).text.splitlines()
        dropped = next(line for line in exported if line.startswith("draftgate_log_dropped"))
        server.process.terminate()
        started, code = time.monotonic(), server.process.wait(120)
        figures = {"statuses": dict(statuses), "dropped_lines": float(dropped.split()[-1])}
        figures |= asdict(gaps) | {"exit_seconds": round(time.monotonic() - started, 1)}
        yield _result(DRAFTGATE, figures, _flowing(gaps) | {"SIGTERM ends it with 0": code == 0})


def _flood(servers: SoakServers, scale: float) -> Iterator[SoakResult]:
    pairs, keys = max(2, math.ceil(10 * scale)), servers.folder / "flood-keys"
    keys.write_text(teams.flood_keys(pairs))
    flags = f"--api-key-file={keys}", f"--max-num-queued-reqs={overload.QUEUE}"
    with servers.start(DRAFTGATE, *flags) as server, ProcessPoolExecutor(1) as sender:
        sender.submit(int).result()  # It forks now, while there is no other thread.
        for rested in (False, True):
            seen = teams.flood(server, sender, pairs, rested=rested)
            targets = {"the other key gets no refusal": set(seen.other_key) == {200}}
            # A key that has been idle may use a minute's tokens at once, so its flood is served.
            if not rested:
                targets["its TTFT is within 1.2x"] = seen.first_token_ratio.value <= 1.2
            yield _result(DRAFTGATE, {"rested": rested, **asdict(seen)}, targets)


def _many_keys(servers: SoakServers, scale: float) -> Iterator[SoakResult]:
    (keys := servers.folder / "many-keys").write_text("sk-only")
    with servers.start(DRAFTGATE, f"--api-key-file={keys}") as server:
        seen = teams.many_keys(server, keys, max(2, math.ceil(24 * scale)))
    targets = {
        f"10,000 {side} keys keep 0.98x the throughput": ratio.value >= 0.98
        for side, ratio in seen.throughput_ratio.items()
    }
    yield _result(DRAFTGATE, asdict(seen), targets)


def _flowing(gaps: stalls.Gaps) -> dict[str, bool]:
    return {"streams and probes wait under 1 s": 0 < max(gaps.stream, gaps.probe) < 1}


PARTS: dict[str, Callable[[SoakServers, float], Iterator[SoakResult]]] = {
    "overload": _overload,
    "sigterm": partial(_stops, stops.terminate),
    "kill": partial(_stops, stops.kill_engine),
    "generated": _generated,
    "bodies": _bodies,
    "beside-bodies": _beside_bodies,
    "stuck-reader": _stuck_reader,
    "flood": _flood,
    "many-keys": _many_keys,
}
