"""Rules for vLLM's `enable_adaptive_verification`, which trims each request's draft on the GPU."""

from collections.abc import Iterator, Mapping

from drafters.base import Method
from drafters.fit.pair import Findings, Plan, is_on
from drafters.fit.platforms import uses_v1_runner

OPTION = "enable_adaptive_verification"
# The full graphs of these backends need every request in a batch to have the same width.
_UNIFORM_BACKENDS = ("ROCM_AITER_FA", "ROCM_OCTAVE")
_REFUSED_WITH = {
    "enable_lora": "does not work with LoRA adapters",
    "enable_return_routed_experts": "does not work with --enable-return-routed-experts",
    "return_sampling_mask": "does not work with --return-sampling-mask",
}


def findings(plan: Plan, method: Method) -> Findings:
    if not is_on(plan.options.get(OPTION)):
        return
    if reason := next(_obstacles(plan, method), None):
        yield "error", f"The drafter's {OPTION} {reason}. Remove one of the two."
    elif method.name == "ngram" or uses_v1_runner(plan, method):
        lack = "n-gram has no confidences" if method.name == "ngram" else "its V1 runner lacks it"
        yield "warning", f"vLLM ignores the drafter's {OPTION}, because {lack}. Remove it."
    else:
        yield "ok", "vLLM will choose how much of each request's draft to verify."


def _obstacles(plan: Plan, method: Method) -> Iterator[str]:
    engine = plan.engine
    compilation = engine.get("compilation_config")
    mode = compilation.get("cudagraph_mode") if isinstance(compilation, Mapping) else None
    if plan.platform == "cpu":
        yield "needs full CUDA graphs, and the platform is a CPU"
    if is_on(engine.get("enforce_eager")):
        yield "needs full CUDA graphs, which --enforce-eager turns off"
    if mode is not None and str(mode).upper() in ("NONE", "PIECEWISE"):
        yield f"needs full CUDA graphs, which cudagraph_mode {mode} turns off"
    if mode is None and (level := str(engine.get("optimization_level"))) in ("0", "1"):
        yield f"needs full CUDA graphs, which -O{level} turns off"
    yield from (reason for name, reason in _REFUSED_WITH.items() if is_on(engine.get(name)))
    if plan.ranks("pipeline_parallel_size") != 1:
        yield "does not work with pipeline parallelism"
    if (backend := str(engine.get("attention_backend")).upper()) in _UNIFORM_BACKENDS:
        yield f"needs graphs for drafts of several lengths, which {backend} does not have"
    if is_on(plan.options.get("use_local_argmax_reduction")) and method.name != "dspark":
        yield "needs the drafter's logits, which use_local_argmax_reduction does not compute"
