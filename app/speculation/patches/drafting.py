"""The declarations for how a worker makes drafts, and how it verifies them."""

from ...patching.patch import Patch, by_name
from ...patching.targets import Target

_V2 = "vllm.v1.worker.gpu"
_V2_SAMPLER = f"{_V2}.spec_decode.rejection_sampler"
_V2_VERIFY = (
    "RejectionSampler._verify(logits draft_logits draft_sampled pos cu_num_logits idx_mapping "
    "idx_mapping_np expanded_idx_mapping)"
)
_V2_PROPOSES_K = Target(f"{_V2}.model_runner", texts=["num_speculative_tokens=num_spec_tokens"])
_PROPOSE = "propose(input_batch *num_speculative_tokens *dummy_run)"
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
                [
                    "DFlashSpeculator.__init__(vllm_config device)",
                    "DFlashSpeculator.num_query_per_req",
                ],
            ),
            Target("vllm.model_executor.models.qwen3_dflash2", ["DFlashGroupedConv.block_size"]),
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
            Target(
                f"{_V2}.spec_decode.dflash2.speculator",
                [
                    "DFlash2Speculator.candidate_sampler",
                    "CandidateSampler.sample(candidate_ids scores num_reqs sample_pos idx_mapping "
                    "temperature seeds draft_tokens draft_logits use_fp64)",
                ],
            ),
            Target(
                f"{_V2}.sample.gumbel",
                ["gumbel_noised_argmax(logits keys mask seed pos temp IS_DRAFTING USE_FP64)"],
            ),
            Target(f"{_V2}.states", ["RequestState.req_id_to_index", "RequestState.max_num_reqs"]),
        ],
        hook="speculator",
        code="speculation.sampled.speculator.SamplingSpeculator",
    ),
    Patch(
        "draft_vocabulary",
        "speed",
        [
            Target(
                "vllm.model_executor.layers.logits_processor",
                ["LogitsProcessor._apply_head(lm_head hidden_states embedding_bias)"],
                ["self._apply_head(lm_head, hidden_states, embedding_bias)"],
            ),
            Target(
                "vllm.model_executor.layers.vocab_parallel_embedding",
                ["VocabParallelEmbedding.shard_indices", "UnquantizedEmbeddingMethod"],
            ),
            Target(
                f"{_V2}.model_runner",
                [
                    "GPUModelRunner.get_draft_model",
                    "GPUModelRunner.execute_model_state",
                    "ExecuteModelState.input_batch",
                ],
            ),
        ],
        hook="worker",
        code="speculation.vocabulary.worker.VocabularyWorker",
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
        "drafter_time",
        "speed",
        [
            Target(
                f"{_V2}.model_runner", ["GPUModelRunner.speculator"], ["self.speculator.propose("]
            )
        ],
        hook="worker",
        code="speculation.worker.drafter_time.TimingWorker",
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
)
