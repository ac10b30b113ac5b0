"""Refuse the options that Draftgate does not support, and the names that vLLM does not have.

`check` takes vLLM's names from the table of a release, and `serve` from the installed vLLM.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

import drafters
from drafters.releases import Release
from drafters.vllm_names import all_names, names_in

from ..errors import UsageError
from ..utils.text import nearest, suggest
from .deployment import Deployment
from .flags import engine_options, read_flags
from .layers import OWN_OPTIONS, flag_of, option_name

LIST_OPTIONS = "`draftgate serve --help=all` lists the options."
_ONE_PROCESS = "Draftgate runs one HTTP process for each engine. Remove it, or start more gateways."
_HTTP_ONLY = "Draftgate serves HTTP only. Remove it."
_NO_ROUTES = "Draftgate does not serve the routes that it is for. Remove it."

# Only vLLM's own launcher, or a route that Draftgate leaves out, would act on these options.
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
# A refused option may be given a value that changes nothing: none, false, or the one listed here.
_HARMLESS = {
    "api_server_count": "1",
    "data_parallel_supervisor_port": "9256",
    "dp_supervisor_probe_interval_s": "5",
    "dp_supervisor_probe_timeout_s": "5",
    "dp_supervisor_probe_failure_threshold": "3",
    "enable_flash_late_interaction": "true",
    "cohere_is_reasoning_model": "true",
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


def refuse_without_vllm(
    deployment: Deployment, environ: Mapping[str, str], release: Release
) -> None:
    """Refuse, from the table of names, what `serve` would refuse on that release."""
    names = names_in(release)
    for flag in read_flags(deployment.engine_flags, release):
        if flag.row is None:
            raise unknown_flag(flag.spelling, names, release)
    refuse_unknown_options(deployment, names, release)
    keys, methods = (
        [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        for prefix in ("drafter.", "method.")
    )
    refuse_unknown_drafter(deployment, keys, methods, str(release))
    refuse_unsupported(deployment, environ, release)


def refuse_unsupported(
    deployment: Deployment, environ: Mapping[str, str], release: Release
) -> None:
    for name, value in engine_options(deployment, release).items():
        text = str(value).lower().removesuffix(".0")
        if name in REFUSED and text not in ("none", _HARMLESS.get(name, "false")):
            flag = flag_of(f"no_{name}" if text == "false" else name)
            raise UsageError(f"{flag} is not supported. {REFUSED[name]}")
    for variable, reason in REFUSED_VARIABLES.items():
        if environ.get(variable, "0") not in ("", "0"):
            raise UsageError(f"{variable} is not supported. {reason} Unset it.")


def unknown_flag(flag: str, vllm_flags: Iterable[str], release: Release) -> UsageError:
    known = [*_long(vllm_flags), *map(flag_of, OWN_OPTIONS)]
    hint = _history(flag, release) or suggest(flag, known, LIST_OPTIONS)
    return UsageError(f"Neither Draftgate nor vLLM {release} has the flag {flag}. {hint}")


def refuse_unknown_options(
    deployment: Deployment, vllm_flags: Iterable[str], release: Release
) -> None:
    """Refuse a key under `engine` that is not one of vLLM's flags."""
    known = set(map(option_name, _long(vllm_flags))) - {"config", "help"}
    for key in deployment.engine:
        if (name := key.partition(".")[0]) not in known:
            hint = _history(flag_of(name), release) or suggest(
                name, [*known, *OWN_OPTIONS], "Remove it."
            )
            where = deployment.origin("engine", key)
            raise UsageError(f"{where}: vLLM {release} has no option {name!r} for a file. {hint}")


def refuse_unknown_drafter(
    deployment: Deployment, vllm_keys: Collection[str], vllm_methods: Collection[str], version: str
) -> None:
    drafter = deployment.drafter
    for key in drafter.options:
        if key not in vllm_keys:
            hint = suggest(key, vllm_keys, f"vLLM {version} has none like it, so remove it.")
            where = deployment.origin("drafter", key)
            raise UsageError(f"{where}: unknown drafter key {key!r}. {hint}")
    method = drafters.find(drafter.method or "none")
    if method.name != "none" and method.vllm_name not in vllm_methods:
        ours = [known.name for known in drafters.methods()]
        hint = suggest(method.name, ours, f"Upgrade vLLM, or choose one of {', '.join(ours)}.")
        where = deployment.origin("drafter", "method")
        raise UsageError(
            f"{where}: vLLM {version} has no drafting method {drafter.method!r}. {hint}"
        )


def refuse_near_misses(flags: Sequence[str], others: Sequence[str] = ()) -> None:
    """Refuse a misspelt flag of Draftgate's, which would otherwise pass for one of vLLM's."""
    names = {*OWN_OPTIONS, "config", *others} - {"log_format"}  # vLLM has --load-format.
    ours = list(map(flag_of, names))
    for flag in (word.partition("=")[0] for word in flags if word.startswith("--")):
        if meant := nearest(flag.replace("_", "-"), ours, cutoff=0.82):
            raise UsageError(f"There is no flag {flag}. Did you mean {meant!r}?")


def _long(flags: Iterable[str]) -> list[str]:
    return [flag for flag in flags if flag.startswith("--")]


def _history(flag: str, release: Release) -> str | None:
    """The hint for a flag that another vLLM release has, or had."""
    if (name := option_name(flag)) in _REPLACED:
        return f"vLLM has dropped it. Use {_REPLACED[name]}."
    if name in _GONE:
        return "vLLM has dropped it, and nothing takes its place. Remove it."
    for row in all_names():
        if row.name == flag and not row.is_in(release):
            if row.last:
                return f"vLLM {row.last} was the last to have it. Remove it."
            return f"It came with vLLM {row.first}. Remove it, or upgrade vLLM."
    return None
