"""Options that `vllm serve` once had or still has, and that Draftgate refuses."""

from collections.abc import Mapping

from ..errors import UsageError

_ONE_PROCESS = "Draftgate runs one HTTP process for each engine. Remove it, or start more gateways."
_HTTP_ONLY = "Draftgate serves HTTP only. Remove it."
_NO_ROUTES = "Draftgate does not serve the routes that it is for. Remove it."

# What only vLLM's own launcher, or a route that we leave out, would act on.
REFUSED = {
    "headless": "A gateway always has a front end. Run `vllm serve --headless` on that node.",
    "api_server_count": _ONE_PROCESS,
    "data_parallel_multi_port_external_lb": _ONE_PROCESS,
    "data_parallel_supervisor_port": _ONE_PROCESS,
    "dp_supervisor_probe_interval_s": _ONE_PROCESS,
    "dp_supervisor_probe_timeout_s": _ONE_PROCESS,
    "dp_supervisor_probe_failure_threshold": _ONE_PROCESS,
    "grpc": _HTTP_ONLY,
    "grpc_port": _HTTP_ONLY,
    "tokens_only": _NO_ROUTES,
    "enable_scale_out": _NO_ROUTES,
    "mm_tensor_refs_config": _NO_ROUTES,
    "enable_elastic_ep": _NO_ROUTES,
    "enable_fault_tolerance": _NO_ROUTES,
    "enable_flash_late_interaction": _NO_ROUTES,
    "cohere_is_reasoning_model": _NO_ROUTES,
}
REFUSED_VARIABLES = {
    "VLLM_USE_RUST_FRONTEND": "Draftgate is the front end.",
    "VLLM_SERVER_DEV_MODE": "Draftgate does not serve vLLM's development routes.",
}


_IN_DRAFTER = "`{}` in --speculative-config"
# What took the place of each flag that vLLM has dropped.
_REPLACED = {
    "speculative_model": "--spec-model, or --spec-method ngram for [ngram]",
    "num_speculative_tokens": "--spec-tokens",
    "speculative_draft_tensor_parallel_size": _IN_DRAFTER.format("draft_tensor_parallel_size"),
    "spec_draft_tp": _IN_DRAFTER.format("draft_tensor_parallel_size"),
    "speculative_model_quantization": _IN_DRAFTER.format("quantization"),
    "speculative_max_model_len": _IN_DRAFTER.format("max_model_len"),
    "ngram_prompt_lookup_max": _IN_DRAFTER.format("prompt_lookup_max"),
    "ngram_prompt_lookup_min": _IN_DRAFTER.format("prompt_lookup_min"),
    "speculative_disable_by_batch_size": "--spec-tokens auto, which follows the load",
    "disable_log_requests": "--no-enable-log-requests, which is the default",
    "guided_decoding_backend": "--structured-outputs-config.backend",
    "enable_reasoning": "--reasoning-parser alone",
    "task": "--runner and --convert",
    "rope_scaling": "`rope_parameters` in --hf-overrides",
    "rope_theta": "`rope_parameters` in --hf-overrides",
    "max_seq_len_to_capture": "--max-cudagraph-capture-size",
    "cuda_graph_sizes": "--cudagraph-capture-sizes",
    "num_scheduler_steps": "--async-scheduling",
    "worker_use_ray": "--distributed-executor-backend ray",
    "override_pooler_config": "--pooler-config",
    "disable_mm_preprocessor_cache": "--mm-processor-cache-gb 0",
    "log_config_file": "--logging-config",
}
_GONE = (
    "use_v2_block_manager",
    "num_lookahead_slots",
    "speculative_disable_mqa_scorer",
    "spec_decoding_acceptance_method",
    "typical_acceptance_sampler_posterior_threshold",
    "typical_acceptance_sampler_posterior_alpha",
    "disable_logprobs_during_spec_decoding",
    "swap_space",
    "preemption_mode",
    "disable_frontend_multiprocessing",
    "disable_async_output_proc",
)


def successor(name: str) -> str | None:
    """The hint, for an option that the vLLM in question does not have."""
    if name in _REPLACED:
        return f"vLLM has dropped it. Use {_REPLACED[name]}."
    return "vLLM has dropped it, and nothing takes its place. Remove it." if name in _GONE else None


def refuse_option(name: str, value: object) -> None:
    """For a value that is not vLLM's default."""
    if name in REFUSED and (name, str(value)) != ("api_server_count", "1"):
        flag = ("--no-" if value is False else "--") + name.replace("_", "-")
        raise UsageError(f"{flag} cannot be honoured. {REFUSED[name]}")


def refuse_variables(environ: Mapping[str, str]) -> None:
    for variable, reason in REFUSED_VARIABLES.items():
        if environ.get(variable, "0") not in ("", "0"):
            raise UsageError(f"{variable} cannot be honoured. {reason} Unset it.")
