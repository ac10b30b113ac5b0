"""What stock vLLM accepts of a drafter that `draftgate train` wrote."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from app.config import Deployment
from app.cpu.environment import cpu_environment
from app.errors import DraftgateError
from app.measure.client.load import run_load
from app.measure.client.spec import LoadSpec
from app.measure.launch.launcher import Launcher
from app.training.folder import Record
from app.workloads import Prompt, read_workload

_IN_FLIGHT = 16


def read_record(out: Path) -> Record:
    return Record.model_validate_json((out / "training.json").read_bytes())


def evaluated_prompts(out: Path) -> list[Prompt]:
    """The held-out prompts on whose answers the trainer evaluated the drafter."""
    prompts = read_workload(str(out / "held-out.jsonl"))
    return prompts[: read_record(out).progress.evaluated_examples]


def deployment_of(out: Path, tokens: int | str, **engine: object) -> Deployment:
    record, checkpoint = read_record(out), str(out.absolute() / "drafter")
    drafter = {"method": record.options.method, "model": checkpoint}
    return Deployment.model_validate(
        {
            "version": 1,
            "model": record.data.model,
            "drafter": drafter | {"num_speculative_tokens": tokens},
            "engine": {"dtype": "float32", "enforce_eager": True} | engine,
        }
    )


def stock_acceptance(
    deployment: Deployment,
    prompts: Sequence[Prompt],
    log: Path,
    environ: Mapping[str, str],
    max_tokens: int | None = None,
) -> list[float]:
    """The acceptance rate at each position, from the counters of `vllm serve`."""

    async def measure() -> str:
        launcher = Launcher({}, environ, start_timeout=900, timeout=900)
        async with launcher.serving_vllm(deployment, log, cpu_environment(environ)) as server:
            load = LoadSpec(server.model, prompts, max_tokens)
            result = await run_load(server.endpoint, load, len(prompts), _IN_FLIGHT)
            if result.failures:
                raise DraftgateError(f"A request failed: {result.failures[0]}. See {log}.")
            async with server.endpoint.client() as client:
                return (await client.get(f"{server.endpoint.root}/metrics")).text

    families = text_string_to_metric_families(asyncio.run(measure()))
    samples = [sample for family in families for sample in family.samples]
    (drafts,) = (one.value for one in samples if one.name == "vllm:spec_decode_num_drafts_total")
    by_position = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    return [one.value / drafts for one in samples if one.name == by_position]
