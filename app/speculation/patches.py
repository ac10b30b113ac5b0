"""What speculation changes in vLLM, and the private names that it relies on for that.

`platform` says when each of a worker's applies.
"""

from ..patching.patch import Patch, by_name
from ..patching.targets import Target

_CONFIG = "vllm.config.vllm"
_V2 = "vllm.v1.worker.gpu"
_V2_SAMPLER = f"{_V2}.spec_decode.rejection_sampler"
_V2_VERIFY = (
    "RejectionSampler._verify(logits draft_logits draft_sampled pos cu_num_logits idx_mapping "
    "idx_mapping_np expanded_idx_mapping)"
)
_V2_PROPOSES_K = Target(f"{_V2}.model_runner", texts=["num_speculative_tokens=num_spec_tokens"])
_PROPOSE = "propose(input_batch *num_speculative_tokens *dummy_run)"
_READS_TABLE = ["build_dynamic_sd_schedule_lookup"]
_SPECULATOR_HOOK = (
    Target(
        f"{_V2}.spec_decode.speculator_config",
        [
            "register_speculative_method(name config_cls)",
            "SpeculatorConfig.speculator_class",
            "SpeculatorConfig.prefer_dense_token_history",
        ],
        ["spec_config.custom_method"],
        since=(0, 34),
    ),
    Target(
        f"{_V2}.model_runner",
        texts=["= init_speculator(", "= RequestState(", "use_dense_all_token_ids=use_dense"],
    ),
)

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
        "seeds",
        "safety",
        [
            Target(
                _V2_SAMPLER,
                [
                    _V2_VERIFY,
                    "RejectionSampler.watermark_key",
                    "RejectionSampler.num_speculative_steps",
                ],
                ["self._verify(", "= rejection_sample("],
            ),
            Target(
                f"{_V2}.sample.gumbel",
                [
                    "gumbel_sample(logits expanded_idx_mapping temperature seed pos "
                    "apply_temperature *is_drafting *use_fp64)"
                ],
            ),
            Target(f"{_V2}.sample.states", ["SamplingStates.seeds_set"]),
            Target(f"{_V2}.model_runner", texts=["= self.rejection_sampler("]),
        ],
        hook="sampler",
        code="speculation.worker.sampler.SeededSampler",
    ),
    Patch(
        "sampled_drafts",
        "speed",
        [
            *_SPECULATOR_HOOK,
            Target(
                f"{_V2}.spec_decode.speculator",
                [
                    "DraftModelSpeculator.sample_draft(hidden_states sample_src_positions "
                    "idx_mapping temperature seeds draft_step draft_logits spec_step_idx)",
                    "DraftModelSpeculator.compute_draft_logits(hidden_states spec_step_idx)",
                    "DraftModelSpeculator.seeds",
                    "DraftModelSpeculator.use_fp64_gumbel",
                ],
            ),
            Target(
                f"{_V2}.spec_decode.dspark.speculator",
                ["DSparkSpeculator._sample_logits(logits idx_map sample_pos)"],
                ["sample_pos - 1,", "model.draft_id_to_target_id"],
            ),
            Target(f"{_V2}.states", ["RequestState.req_id_to_index", "RequestState.max_num_reqs"]),
        ],
        hook="speculator",
        code="speculation.sampled.speculator.SamplingSpeculator",
    ),
    Patch(
        "chosen_logprobs",
        "safety",
        [
            Target(
                _V2_SAMPLER,
                [
                    _V2_VERIFY,
                    "RejectionSampler._verify_in_chunks(logits input_batch draft_logits "
                    "draft_sampled pos max_chunk_logits *max_num_logprobs)",
                    "RejectionSampler._get_logprobs_tensors(sampled num_sampled logits)",
                    "compute_topk_scores",
                ],
            )
        ],
        until=(0, 33),
        hook="sampler",
        code="speculation.worker.sampler.ChosenLogprobsSampler",
    ),
    Patch(
        "suffix_scopes",
        "safety",
        [
            *_SPECULATOR_HOOK,
            Target(f"{_V2}.model_runner", texts=["self.speculator.on_requests_finished("]),
            Target(
                f"{_V2}.spec_decode.suffix.speculator",
                [
                    "_corpus_draft(row seq_len table_ptr corpus_ptr corpus_len HASH_MUL "
                    "NUM_BUCKETS SLOTS MAX_DEPTH DEPTH_PO2 K K_PO2)",
                    *(
                        f"SuffixSpeculator.{name}"
                        for name in ("req_states", "has_corpus", "corpus", "table", "max_depth")
                    ),
                    "SuffixSpeculator.on_requests_finished(finished_req_ids)",
                ],
                [
                    "= _corpus_draft(",
                    "row = token_ids_ptr + req * token_ids_stride",
                    "(2, self.num_buckets if self.has_corpus else 1, _BUCKET_SLOTS)",
                    "token_ids = self.req_states.all_token_ids.gpu",
                ],
            ),
        ],
        since=(0, 34),
        hook="speculator",
        code="speculation.worker.suffix.ScopedSuffixSpeculator",
    ),
    Patch(
        "skip_drafter_gemma4",
        "speed",
        [
            *_SPECULATOR_HOOK,
            _V2_PROPOSES_K,
            Target(f"{_V2}.spec_decode.gemma4.speculator", ["Gemma4Speculator"]),
            Target(
                f"{_V2}.spec_decode.target_dependent_ar.speculator",
                [f"TargetDependentARSpeculator.{_PROPOSE}"],
            ),
        ],
        hook="speculator",
        code="speculation.worker.speculator.SkippedAtZero",
    ),
    Patch(
        "draft_model_k",
        "speed",
        [
            *_SPECULATOR_HOOK,
            _V2_PROPOSES_K,
            Target(
                f"{_V2}.spec_decode.standalone_ar.speculator",
                [f"StandaloneARSpeculator.{_PROPOSE}"],
                ["self.num_speculative_steps"],
            ),
        ],
        until=(0, 33),
        hook="speculator",
        code="speculation.worker.speculator.DraftsOnlyK",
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
    Patch(
        "lookup",
        "speed",
        [
            *_SPECULATOR_HOOK,
            _V2_PROPOSES_K,
            Target("vllm.v1.outputs", ["AsyncModelRunnerOutput.get_output"]),
            Target(
                "vllm.v1.core.sched.output",
                ["SchedulerOutput.num_invalid_spec_tokens"],
                until=(0, 34),
            ),
            Target(
                "vllm.v1.outputs",
                [
                    "ModelRunnerOutput.num_drafted_tokens_per_req",
                    "ModelRunnerOutput.num_verified_tokens_per_req",
                ],
                since=(0, 35),
            ),
            Target(
                "vllm.distributed.parallel_state",
                ["get_tp_group", "get_pcp_group", "GroupCoordinator.broadcast(input_)"],
            ),
            Target(
                f"{_V2}.spec_decode.speculator",
                [f"BaseSpeculator.{_PROPOSE}", "BaseSpeculator.init_cudagraph_manager"],
                ["def load_model(self, target_model"],
            ),
            Target(
                f"{_V2}.spec_decode.dflash.speculator",
                ["DFlashSpeculator.__init__(vllm_config device)"],
            ),
            Target(
                f"{_V2}.states",
                [
                    f"RequestState.{attribute}"
                    for attribute in (
                        *("all_token_ids", "total_len", "prompt_len", "prefill_len"),
                        *("max_seq_len", "draft_tokens", "req_id_to_index", "vocab_size"),
                    )
                ],
            ),
        ],
        hook="speculator",
        code="speculation.lookup.speculator.LookupSpeculator",
    ),
    Patch(
        "swap",
        "speed",
        [
            Target(
                "vllm.model_executor.model_loader.reload.layerwise",
                [
                    "initialize_layerwise_reload(model)",
                    "finalize_layerwise_reload",
                    "get_layerwise_info(layer)",
                ],
                ["info.can_load()", "info.load_numel ", "info.reset()"],
            ),
            Target(f"{_V2}.model_runner", ["GPUModelRunner.get_draft_model"]),
            Target(
                f"{_V2}.spec_decode.dspark.speculator",
                texts=["self._d2t_scatter_index", "self._draft_scatter_buf"],
            ),
            Target("vllm.v1.engine.core_client", texts=["async def call_utility_all_async("]),
        ],
        hook="worker",
        code="swap.worker.SwappingWorker",
    ),
    Patch(
        "renew_prefixes",
        "speed",
        [
            Target("vllm.sampling_params", ["SamplingParams.skip_reading_prefix_cache"]),
            Target("vllm.v1.core.kv_cache_manager", ["KVCacheManager.get_blocks(request_id)"]),
            Target(
                "vllm.v1.core.block_pool",
                [
                    "BlockHashToBlockMap.get_one_block(key)",
                    "BlockPool.cached_block_hash_to_block",
                    "BlockPool.evict_blocks(block_ids)",
                ],
            ),
        ],
        hook="scheduler",
        code="swap.prefix_cache.RenewingScheduler",
    ),
    Patch(
        "capture",
        "safety",
        [
            Target(
                f"{_V2}.model_runner",
                [
                    "GPUModelRunner.execute_model_state",
                    "ExecuteModelState.input_batch",
                    "ExecuteModelState.hidden_states",
                    "ExecuteModelState.aux_hidden_states",
                ],
            ),
            Target(
                f"{_V2}.input_batch",
                ["InputBatch.query_start_loc_np", "InputBatch.num_computed_tokens_np"],
            ),
            Target("vllm.config.parallel", ["ParallelConfig.data_parallel_index"]),
        ],
        hook="worker",
        code="learning.capture.CapturingWorker",
    ),
)
