"""Two servers are up, and take each request or wave in turn.

Only two fit in memory, so each baseline (a setting of `vllm serve`) runs against a fresh gateway,
which starts with nothing learnt. Both have the same GEMM kernel.
"""

import argparse
import asyncio
import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from app.errors import DraftgateError
from app.measure.bench.results import LoadResult
from app.measure.client.endpoint import Endpoint
from app.measure.client.load import run_load
from app.measure.client.spec import LoadSpec
from app.measure.intervals import mean_ratio
from app.utils import hardware
from benchmarks.paired.workloads import FULL, FULL_CACHE_BYTES, PairedWorkload
from benchmarks.serving.measure import in_turn, pair_setup
from scripts import models
from testkit.process import ServerProcess
from testkit.servers import GATEWAY_DRAFTING, PEER, ServerSetup, same_kernel_flags

_DRAFT_MODEL = {"method": "draft_model", "model": pair_setup().drafter}
_NGRAM = {"method": "ngram", "prompt_lookup_max": 5}
# Each baseline's --speculative-config.
BASELINES: dict[str, dict[str, object] | None] = {
    "none": None,
    **{f"K={k}": _DRAFT_MODEL | {"num_speculative_tokens": k} for k in (2, 3, 5)},
    # Block verification needs the V2 runner, which a CPU does not have.
    "probabilistic": _DRAFT_MODEL
    | {"num_speculative_tokens": 3, "draft_sample_method": "probabilistic"},
    "ngram-8": _NGRAM | {"num_speculative_tokens": 8, "prompt_lookup_min": 2},
    "ngram-24": _NGRAM | {"num_speculative_tokens": 24, "prompt_lookup_min": 3},
    "suffix": {"method": "suffix"},
    "table": _DRAFT_MODEL
    | {
        "num_speculative_tokens": 3,
        "num_speculative_tokens_per_batch_size": [(1, 2, 3), (3, 8, 1), (9, 256, 0)],
    },
}
_WARM_UP = [[{"role": "user", "content": "Tell me a story."}]]
_TOOLS = ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
# Turns are added until the interval's upper end is within this factor of the ratio.
_PRECISION = 1.1


@dataclass(frozen=True)
class PairedSpeeds:
    """Tokens a second in one turn: `theirs` for the baseline `rival`, `ours` for the gateway.

    The fields are the keys of the stored JSON Lines.
    """

    rival: str
    work: str
    theirs: float
    ours: float
    their_tokens_per_step: float = math.nan
    our_tokens_per_step: float = math.nan


def gateway_setup(cache_bytes: int = 4 * hardware.GIB) -> ServerSetup:
    """What `make run` serves. By default it has room for 64 requests, so that none is preempted."""
    cache = f"--kv-cache-memory-bytes={cache_bytes}"
    setup = replace(
        pair_setup(), tokens="auto", flags=["--dtype=bfloat16", "--enforce-eager", cache, *_TOOLS]
    )
    for name in (setup.model, setup.drafter):
        models.download(name)
    return setup


def run_against(
    rival: str, works: Sequence[PairedWorkload], args: argparse.Namespace, folder: Path
) -> Iterator[PairedSpeeds]:
    """A full cache needs servers of its own."""
    if roomy := [work for work in works if work.text != FULL]:
        yield from _run_pair(rival, gateway_setup(), roomy, args, folder / rival)
    if full := [work for work in works if work.text == FULL]:
        setup = gateway_setup(FULL_CACHE_BYTES)
        setup = replace(setup, flags=[*setup.flags, "--max-model-len=1024"])
        yield from _run_pair(rival, setup, full, args, folder / f"{rival}-full")


def _run_pair(
    rival: str,
    setup: ServerSetup,
    works: Iterable[PairedWorkload],
    args: argparse.Namespace,
    folder: Path,
) -> Iterator[PairedSpeeds]:
    waves = {work: work.waves(args.data, args.waves) for work in works}
    flags = [*setup.flags, *same_kernel_flags()]
    if (drafter := BASELINES[rival]) is not None:
        flags.append(f"--speculative-config={json.dumps(drafter)}")
    folder.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        theirs = stack.enter_context(replace(setup, flags=flags).launch(PEER, folder))
        if args.plain_passes:
            extension = f"--worker-extension-cls={__package__}.plain_passes.Extension"
            variables = {**setup.variables, "PYTHONPATH": str(Path(__file__).parents[2])}
            setup = replace(setup, flags=[*setup.flags, extension], variables=variables)
        ours = stack.enter_context(setup.launch(GATEWAY_DRAFTING, folder))
        for server in (theirs, ours):
            server.wait_for("/ready")
        run(theirs, LoadSpec.of_messages(setup.model, _WARM_UP, 8))  # The gateway warms itself up.
        for work, turns in waves.items():
            ratios: list[float] = []
            for number, wave in enumerate(turns):
                if number >= work.turns * args.waves and (args.quick or _is_precise(ratios)):
                    break
                load = LoadSpec(setup.model, wave, work.max_tokens)
                results = {s.url: run(s, load) for s in in_turn([theirs, ours], number)}
                both = results[theirs.url], results[ours.url]
                ratios.append(speed(both[1]) / speed(both[0]))
                yield PairedSpeeds(
                    rival, str(work), *map(speed, both), *map(_tokens_per_step, both)
                )


def _is_precise(ratios: Sequence[float]) -> bool:
    ratio = mean_ratio(ratios)
    return ratio.high <= _PRECISION * ratio.value


def _tokens_per_step(result: LoadResult) -> float:
    return (result.counters and result.counters.tokens_per_step) or math.nan


def run(server: ServerProcess, load: LoadSpec) -> LoadResult:
    """Send all of the load's prompts concurrently."""
    count = len(load.prompts)
    result = asyncio.run(run_load(Endpoint(server.url), load, count, count))
    if result.failures:
        raise DraftgateError(f"A request failed: {result.failures[0]}. See {server.log}.")
    return result


def speed(result: LoadResult) -> float:
    """Decode speed for one request. In a batch prefill overlaps decode, so it is included."""
    samples = result.samples
    if len(samples) > 1 or not samples[0].seconds_per_token:
        return result.tokens_per_second
    return 1 / samples[0].seconds_per_token
