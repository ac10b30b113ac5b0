"""Rules for parallelism. vLLM finds some of these only once its workers have started."""

from drafters.base import Method
from drafters.checkpoint.checkpoint import Checkpoint
from drafters.fit.pair import Findings, Pair, Plan
from drafters.fit.platforms import uses_v1_runner

_OWN = "draft_tensor_parallel_size"


def findings(pair: Pair, method: Method) -> Findings:
    plan = pair.plan
    if (ranks := _whole(plan.engine.get("tensor_parallel_size", 1))) is None:
        return
    yield from _heads(pair.target, ranks)
    if "tensor_parallel_size" in plan.options:
        yield "error", f"vLLM refuses tensor_parallel_size for a drafter. Use {_OWN}."
    if method.checkpoint == "never" or (own := _whole(plan.options.get(_OWN, ranks))) is None:
        return
    cause = f"{_OWN} is {own}, and the target's tensor parallelism is {ranks}."
    if own not in (1, ranks):
        yield "error", f"{cause} vLLM takes only 1 or the target's, so remove it."
    elif method.vllm_name == "draft_model":
        yield from _heads(pair.drafter, own)
        if own != ranks and uses_v1_runner(plan, method):
            yield "error", f"{cause} vLLM's V1 runner needs them equal, so remove it."


def front_end(plan: Plan) -> Findings:
    if (engines := _whole(plan.engine.get("data_parallel_size", 1)) or 1) == 1:
        return
    yield (
        "warning",
        f"One process will tokenize and stream for all {engines} data-parallel engines, where "
        "`vllm serve` starts one for each, so it may limit their throughput. Unless the engines "
        "share experts, run a gateway for each behind a router: see docs/deployment.md.",
    )


def _heads(model: Checkpoint, ranks: int) -> Findings:
    if (heads := model.number("num_attention_heads")) and heads % ranks:
        cause = f"{model} has {heads} attention heads, which vLLM cannot split among {ranks} ranks."
        yield "error", f"{cause} Choose a tensor parallelism that divides {heads}."


def _whole(value: object) -> int | None:
    """None for what vLLM's parser refuses."""
    return int(text) or None if (text := str(value)).isdecimal() and len(text) < 9 else None
