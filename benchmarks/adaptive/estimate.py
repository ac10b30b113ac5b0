"""`draftgate_speedup_estimate` beside what a client measures, on the SmolLM2 pair."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import mean

import httpx
from prometheus_client.parser import text_string_to_metric_families

from app.measure.client.spec import LoadSpec
from app.measure.client.stream import Sample
from app.workloads import load_workload
from benchmarks.paired.run import gateway_setup, run
from benchmarks.serving.measure import in_turn
from benchmarks.serving.report import table
from testkit.process import ServerProcess
from testkit.servers import GATEWAY_DRAFTING

_AUTO, _TOLERANCE = "auto", 0.1
_ADMIN_KEY = "benchmark-admin-key"
_VARIABLES = {"DRAFTGATE_ADMIN_KEY": _ADMIN_KEY, "DRAFTGATE_SPEC_LOOKUP": "off"}


@dataclass(frozen=True)
class Estimate:
    concurrency: int
    estimated: float
    measured: float


def estimates(folder: Path, max_tokens: int, waves: int) -> Iterator[Estimate]:
    """One cold gateway, at `auto` and pinned to K=0 in turn. Prefill is left out of both."""
    setup = replace(gateway_setup(), variables=_VARIABLES)
    prompts = cycle(chain(*zip(load_workload("chat"), load_workload("code"), strict=False)))
    with setup.start(GATEWAY_DRAFTING, folder) as server:
        for concurrency, turns in ((1, 8), (4, 4), (16, 2)):
            times: dict[int | str, float] = {_AUTO: 0, 0: 0}
            seconds = at_zero = 0.0
            for turn in range(turns * waves):
                load = LoadSpec.of_messages(
                    setup.model, list(islice(prompts, concurrency)), max_tokens
                )
                for k in in_turn(list(times), turn):
                    _pin(server, k)
                    before = _counters(server)
                    times[k] += decode_time(run(server, load).samples)
                    if k == _AUTO:
                        grown = _since(before, server)
                        seconds += grown["draftgate_estimated_seconds_total"][0]
                        at_zero += grown["draftgate_baseline_seconds_total"][0]
            yield Estimate(
                concurrency, at_zero / seconds if seconds else 0, times[0] / times[_AUTO]
            )


def report(rows: Sequence[Estimate]) -> tuple[str, bool]:
    """The table, and whether every estimate is within the tolerance."""
    errors = [one.estimated / one.measured - 1 for one in rows]
    lines = [
        (str(one.concurrency), f"{one.estimated:.2f}", f"{one.measured:.2f}", f"{error:+.0%}")
        for one, error in zip(rows, errors, strict=True)
    ]
    head = ("Concurrency", "Estimate", "Measured against K=0", "Error")
    return table(head, lines), all(abs(error) <= _TOLERANCE for error in errors)


def decode_time(wave: Sequence[Sample]) -> float:
    """Seconds per token of the requests that began last. The others waited through a prefill."""
    last = max(sample.first_token_seconds for sample in wave)
    late = (sample for sample in wave if sample.first_token_seconds > 0.95 * last)
    return mean(filter(None, (sample.seconds_per_token for sample in late)))


def _pin(server: ServerProcess, k: int | str) -> None:
    body, headers = {"num_speculative_tokens": k}, {"x-api-key": _ADMIN_KEY}
    httpx.put(f"{server.url}/admin/speculation", json=body, headers=headers).raise_for_status()


def _counters(server: ServerProcess) -> dict[str, list[float]]:
    time.sleep(0.6)  # The gateway polls the steering's counters twice a second.
    values: dict[str, list[float]] = {}
    for family in text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text):
        for sample in family.samples:
            if sample.name.startswith("draftgate_") and "route" not in sample.labels:
                values.setdefault(sample.name, []).append(sample.value)
    return values


def _since(before: dict[str, list[float]], server: ServerProcess) -> dict[str, list[float]]:
    after = _counters(server)
    return {
        name: [b - a for a, b in zip(old, after[name], strict=True)] for name, old in before.items()
    }
