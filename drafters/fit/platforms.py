"""Rules for the hardware, the model runner and parallelism, and for settings that change output."""

from drafters.base import Method
from drafters.checkpoint.checkpoint import Checkpoint
from drafters.fit.context import length
from drafters.fit.facts import EngineFacts, LoraBudget, Setup
from drafters.fit.pair import Findings, Pair, Plan, is_on, whole_number

PLATFORMS = ("rocm", "cuda", "cpu")
_DRAFT_RANKS = "draft_tensor_parallel_size"
# vLLM's defaults on an MI300X, on a CPU and on an H100. Smaller GPUs have the H100's ratio.
_LORA_BUDGETS = {"rocm": LoraBudget(16384, 1024), "cpu": LoraBudget(2048, 128)}
_H100_BUDGET = LoraBudget(8192, 1024)


def expected_engine(pair: Pair, method: Method, context_length: int | None) -> EngineFacts:
    """Predict what vLLM will make of the options. A check for any hardware assumes a GPU."""
    plan, engine, cpu = pair.plan, pair.plan.engine, pair.plan.platform == "cpu"
    batched_tokens = length(engine.get("max_num_batched_tokens"))
    default = _LORA_BUDGETS.get(str(plan.platform), _H100_BUDGET)
    tokens = batched_tokens or default.max_num_batched_tokens
    seqs = length(engine.get("max_num_seqs")) or min(default.max_num_seqs, tokens)
    can_be_async = not cpu and method.checkpoint != "never"
    return EngineFacts(
        plan.release,
        {"parallel_drafting": "peagle" in pair.drafter.kind, **plan.options},
        cpu=cpu,
        v1_runner=uses_v1_runner(plan, method),
        async_scheduling=can_be_async and is_on(engine.get("async_scheduling", True)),
        data_parallel=plan.ranks("data_parallel_size") != 1,
        pipeline_parallel=plan.ranks("pipeline_parallel_size") != 1,
        custom_scheduler=bool(engine.get("scheduler_cls")),
        replays_ssm=is_on(engine.get("use_replayssm")),
        watermarked=bool(engine.get("watermark_config")),
        token_budget=min(filter(None, [context_length, batched_tokens]), default=None),
        lora=LoraBudget(tokens, seqs) if is_on(engine.get("enable_lora")) else None,
    )


def output(plan: Plan) -> Findings:
    if (sampler := plan.options.get("rejection_sample_method")) in ("synthetic", "fly"):
        cause = f"rejection_sample_method {sampler} accepts tokens that the target would not give."
        yield "error", f"{cause} That changes the output, so remove it."
    reduction = plan.environ.get("VLLM_ROCM_QUICK_REDUCE_QUANTIZATION", "")
    if reduction.startswith("INT") and plan.platform in ("rocm", None):
        cause = f"VLLM_ROCM_QUICK_REDUCE_QUANTIZATION={reduction} rounds the sums between GPUs."
        yield "warning", f"{cause} That changes the numerics, with or without a drafter."


def runner(plan: Plan, method: Method) -> Findings:
    if not method.needs_v2_runner or not plan.release.has_v1_runner:
        return
    cause = f"{method.name} needs vLLM's V2 model runner"
    if plan.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "0":
        yield "error", f"{cause}, which VLLM_USE_V2_MODEL_RUNNER=0 turns off. Unset it."
    elif plan.platform == "cpu":
        yield "warning", f"{cause}, which on a CPU needs triton-cpu."


def uses_v1_runner(plan: Plan, method: Method) -> bool:
    """Predict vLLM's choice of runner, assuming that a CPU has no Triton."""
    asked = plan.environ.get("VLLM_USE_V2_MODEL_RUNNER")
    by_default = plan.platform == "cpu" and asked != "1" and not method.needs_v2_runner
    return plan.release.has_v1_runner and (asked == "0" or by_default)


def cpu_state(setup: Setup) -> Findings:
    by_batch_size = setup.engine.options.get("num_speculative_tokens_per_batch_size")
    if setup.corrupts_state and (setup.method.checkpoint == "never" or by_batch_size):
        cause = f"On a CPU, vLLM {setup.engine.release} corrupts this model's state"
        cure = "Use a model drafter with a fixed K, or upgrade vLLM."
        yield "error", f"{cause} when a draft is shorter than K. {cure}"


def tensor_parallelism(pair: Pair, method: Method) -> Findings:
    """vLLM reports some of these mistakes only after its workers have started."""
    plan = pair.plan
    if (ranks := plan.ranks("tensor_parallel_size")) is None:
        return
    yield from _heads(pair.target, ranks)
    if "tensor_parallel_size" in plan.options:
        yield "error", f"vLLM refuses tensor_parallel_size for a drafter. Use {_DRAFT_RANKS}."
    own = whole_number(plan.options.get(_DRAFT_RANKS, ranks))
    if method.checkpoint == "never" or own is None:
        return
    cause = f"{_DRAFT_RANKS} is {own}, and the target's tensor parallelism is {ranks}."
    if own not in (1, ranks):
        yield "error", f"{cause} vLLM takes only 1 or the target's, so remove it."
    elif method.vllm_name == "draft_model":
        yield from _heads(pair.drafter, own)
        if own != ranks and uses_v1_runner(plan, method):
            yield "error", f"{cause} vLLM's V1 runner needs them equal, so remove it."


def data_parallelism(plan: Plan) -> Findings:
    if (engines := plan.ranks("data_parallel_size") or 1) == 1:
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
