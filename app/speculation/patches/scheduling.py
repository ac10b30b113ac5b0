"""The declarations for the scheduler, and for the config and the graphs of a changing K."""

from ...patching.patch import Patch, by_name
from ...patching.targets import Target

_CONFIG = "vllm.config.vllm"
_V2 = "vllm.v1.worker.gpu"
_READS_TABLE = ["build_dynamic_sd_schedule_lookup"]

PATCHES = by_name(
    Patch(
        "aborted_drafts",
        "safety",
        [
            Target(
                "vllm.v1.core.sched.scheduler",
                ["Scheduler._free_request(request)", "Scheduler.update_from_output"],
            ),
            Target(
                "vllm.v1.request",
                [
                    "Request.spec_decode_metrics",
                    "Request.client_index",
                    "RequestStatus.FINISHED_ABORTED",
                ],
            ),
            Target(
                "vllm.v1.engine",
                ["EngineCoreOutput.spec_decode_metrics", "EngineCoreOutputs.outputs"],
            ),
        ],
        hook="scheduler",
    ),
    Patch(
        "prediction_counts",
        "safety",
        [
            Target(
                "vllm.v1.engine.core_client",
                ["BackgroundResources.output_queue_task"],
                ["self.decoder = MsgpackDecoder(EngineCoreOutputs)", "decoder = self.decoder"],
            )
        ],
    ),
    Patch(
        "steering",
        "speed",
        [
            Target(
                "vllm.v1.core.sched.scheduler",
                [
                    "Scheduler.schedule",
                    "Scheduler._update_after_schedule(scheduler_output)",
                    "Scheduler.update_from_output(scheduler_output model_runner_output)",
                    "Scheduler.update_draft_token_ids(draft_token_ids)",
                    "Scheduler._free_request(request)",
                    "Scheduler.num_spec_tokens",
                ],
                [
                    "self._update_after_schedule(",
                    "self._free_request(",
                    "num_lookahead_tokens=self.num_lookahead_tokens",
                ],
            ),
            Target("vllm.v1.core.block_pool", ["BlockPool.get_num_free_blocks"]),
            Target(
                "vllm.v1.core.kv_cache_coordinator", ["KVCacheCoordinator.single_type_managers"]
            ),
            Target(
                "vllm.v1.core.single_type_kv_cache_manager",
                ["SingleTypeKVCacheManager.req_to_blocks", "SingleTypeKVCacheManager.block_size"],
            ),
            Target("vllm.config.speculative", ["SpeculativeConfig.use_multi_module_mtp"]),
            Target(
                "vllm.v1.core.sched.async_scheduler",
                ["AsyncScheduler._update_after_schedule(scheduler_output)"],
                ["scheduler_output.num_spec_tokens_to_schedule"],
            ),
            Target("vllm.v1.core.sched.output", ["SchedulerOutput.num_spec_tokens_to_schedule"]),
            Target("vllm.v1.worker.gpu.model_runner", texts=[".num_spec_tokens_to_schedule"]),
            Target("vllm.v1.engine.core", ["EngineCore.scheduler"], ["getattr(self, method_name)"]),
            Target("vllm.v1.engine.core_client", texts=["async def call_utility_all_async("]),
        ],
        hook="scheduler",
    ),
    Patch(
        "steered_config",
        "speed",
        [
            Target(
                _CONFIG,
                [
                    "VllmConfig._set_cudagraph_sizes",
                    "VllmConfig._set_max_num_scheduled_tokens",
                    "VllmConfig.num_lookahead_tokens",
                ],
            ),
            Target("vllm.engine.arg_utils", ["VllmConfig"], ["config = VllmConfig("]),
            Target(
                _CONFIG, ["VllmConfig._maybe_override_dynamic_sd_cudagraph_mode"], until=(0, 33)
            ),
            Target(
                _CONFIG,
                [
                    "VllmConfig.get_decode_cudagraph_query_lens(decode_query_len)",
                    "VllmConfig.get_draft_decode_cudagraph_request_sizes",
                ],
                since=(0, 34),
            ),
            Target(
                "vllm.v1.worker.gpu.model_runner",
                texts=[".get_decode_cudagraph_query_lens("],
                since=(0, 34),
            ),
            Target(
                "vllm.config.speculative",
                ["SpeculativeConfig.num_speculative_tokens_per_batch_size"],
            ),
        ],
    ),
    Patch(
        "graph_widths",
        "speed",
        [
            Target(
                "vllm.v1.spec_decode.dynamic.utils",
                [
                    "build_dynamic_sd_schedule_lookup(num_speculative_tokens_per_batch_size "
                    "vllm_max_batch_size vllm_num_speculative_tokens)"
                ],
            ),
            Target(f"{_V2}.cudagraph_utils", _READS_TABLE, until=(0, 33)),
            Target(
                f"{_V2}.spec_decode.target_dependent_ar.cudagraph_utils",
                _READS_TABLE,
                until=(0, 33),
            ),
            Target(
                f"{_V2}.spec_decode.autoregressive.cudagraph_utils", _READS_TABLE, since=(0, 34)
            ),
        ],
        code="speculation.worker.graph_capture.capture_every_width",
    ),
    Patch(
        "mamba_widths",
        "speed",
        [
            Target(
                "vllm.v1.attention.backends.mamba_attn",
                [
                    f"BaseMambaAttentionMetadataBuilder.{member}"
                    for member in (
                        "build_for_cudagraph_capture(common_attn_metadata)",
                        "build(common_prefix_len common_attn_metadata *num_accepted_tokens)",
                        "num_spec_tokens",
                    )
                ],
                ["self.build(0, m, num_accepted_tokens=num_accepted_tokens)"],
            )
        ],
        code="speculation.worker.graph_capture.capture_mamba_below_k",
    ),
)
