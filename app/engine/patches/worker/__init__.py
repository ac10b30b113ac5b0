"""The patches of each worker. docs/patches.md says what each is for, and `selection` when."""

from ..patch import Patch
from ..targets import Target

_V1_RUNNER = "vllm.v1.worker.gpu_model_runner"
_V1_SAMPLER = "vllm.v1.sample.rejection_sampler"
_V1_FORWARD = "RejectionSampler.forward(metadata draft_probs logits sampling_metadata)"
_V2 = "vllm.v1.worker.gpu"
_V2_SAMPLER = f"{_V2}.spec_decode.rejection_sampler"
_V2_VERIFY = (
    "RejectionSampler._verify(logits draft_logits draft_sampled pos cu_num_logits idx_mapping "
    "idx_mapping_np expanded_idx_mapping)"
)
_V2_PROPOSES_K = Target(f"{_V2}.model_runner", texts=["num_speculative_tokens=num_spec_tokens"])
_PROPOSE = "propose(input_batch *num_speculative_tokens *dummy_run)"
_CPU_GEMM = Target(
    "vllm.model_executor.layers.utils",
    ["dispatch_cpu_unquantized_gemm(layer remove_weight)"],
    ["layer.cpu_linear("],
)
_READS_TABLE = ["build_dynamic_sd_schedule_lookup"]
_LAST_WITH_V1 = (0, 33)

PATCHES = (
    Patch(
        "cpu_sampler",
        "worker",
        "safety",
        [
            Target(
                _V1_SAMPLER,
                [
                    "expand_batch_to_tokens(x cu_num_tokens num_tokens replace_from replace_to)",
                    "apply_sampling_constraints(logits)",
                ],
            )
        ],
        until=_LAST_WITH_V1,
    ),
    Patch(
        "options_v1",
        "worker",
        "safety",
        [
            Target(_V1_RUNNER, ["build_logitsprocs"]),
            Target(
                "vllm.v1.sample.logits_processor",
                [
                    "build_logitsprocs(vllm_config device is_pin_memory is_pooling_model "
                    "custom_logitsprocs)",
                    "BUILTIN_LOGITS_PROCESSORS",
                ],
            ),
            Target(
                _V1_SAMPLER,
                [
                    _V1_FORWARD,
                    "RejectionSampler.apply_logits_processors(logits sampling_metadata metadata)",
                ],
                ["self.sampler.gather_logprobs("],
            ),
        ],
        until=_LAST_WITH_V1,
    ),
    Patch(
        "min_tokens_v1",
        "worker",
        "safety",
        [
            Target(_V1_SAMPLER, [_V1_FORWARD]),
            Target(
                "vllm.v1.sample.logits_processor.builtin",
                [
                    "MinTokensLogitsProcessor.apply(logits)",
                    "MinTokensLogitsProcessor.apply_with_spec_decode(logits num_draft_tokens)",
                    "MinTokensLogitsProcessor.min_toks",
                ],
                ["# index -> (min_toks, "],
            ),
        ],
        until=_LAST_WITH_V1,
    ),
    Patch(
        "split_prefill_v1",
        "worker",
        "safety",
        [
            Target(
                _V1_RUNNER,
                [
                    "GPUModelRunner._sample",
                    "GPUModelRunner._bookkeeping_sync",
                    "GPUModelRunner.discard_request_mask",
                ],
                ["self.input_batch.generators.get("],
            ),
            Target("vllm.v1.worker.gpu_input_batch", texts=["generators=self.generators,"]),
        ],
        until=_LAST_WITH_V1,
    ),
    Patch(
        "cpu_lora",
        "worker",
        "safety",
        [
            Target(
                "vllm.lora.ops.torch_ops.lora_ops",
                [
                    f"{name}(inputs lora_b_weights output_tensor lora_indices_tensor)"
                    for name in ("bgmv_expand", "bgmv_expand_slice")
                ],
            ),
            Target("vllm.lora.punica_wrapper.punica_cpu", ["bgmv_expand", "bgmv_expand_slice"]),
        ],
        until=(0, 32),
    ),
    Patch(
        "thinking_v1",
        "worker",
        "safety",
        [
            Target(
                "vllm.v1.sample.thinking_budget_state",
                [
                    f"ThinkingBudgetStateHolder.{member}"
                    for member in (
                        "update_state(output_token_ids spec_token_ids repeat_indices)",
                        "apply_to_logits(logits predict_bonus_token spec_token_ids)",
                        "_update_think_state(state)",
                        "_find_last_sequence_index(target_list token_ids)",
                        "_state",
                    )
                ],
                ["return ThinkingBudgetStateHolder("],
            )
        ],
        until=_LAST_WITH_V1,
    ),
    Patch(
        "seeds_v1",
        "worker",
        "safety",
        [
            Target(
                _V1_SAMPLER,
                [
                    _V1_FORWARD,
                    "rejection_sample(draft_token_ids num_draft_tokens max_spec_len "
                    "cu_num_draft_tokens draft_probs target_logits)",
                ],
            ),
            Target("vllm.v1.sample.sampler", ["Sampler.topk_topp_sampler"]),
        ],
        until=_LAST_WITH_V1,
    ),
    Patch(
        "seeds",
        "worker",
        "safety",
        [
            Target(_V2_SAMPLER, [_V2_VERIFY, "RejectionSampler.watermark_key"], ["self._verify("]),
            Target(
                f"{_V2}.sample.gumbel",
                [
                    "gumbel_sample(logits expanded_idx_mapping temperature seed pos "
                    "apply_temperature *is_drafting *use_fp64)"
                ],
            ),
            Target(f"{_V2}.sample.states", ["SamplingStates.seeds_set"]),
        ],
    ),
    Patch(
        "chosen_logprobs",
        "worker",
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
    ),
    Patch(
        "suffix_scopes",
        "worker",
        "safety",
        [
            Target(
                f"{_V2}.model_runner",
                ["GPUModelRunner.add_requests(scheduler_output)"],
                ["self.speculator.on_requests_finished("],
            ),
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
    ),
    Patch(
        "suffix_scopes_v1",
        "worker",
        "safety",
        [
            Target(_V1_RUNNER, ["GPUModelRunner.requests", "GPUModelRunner.drafter"]),
            Target(
                "vllm.v1.spec_decode.suffix_decoding",
                ["SuffixDecodingProposer.suffix_cache"],
                ["self.suffix_cache.start_request(req_id, ", "self.suffix_cache.speculate("],
            ),
        ],
        until=_LAST_WITH_V1,
    ),
    Patch("cpu_gemm", "worker", "speed", [_CPU_GEMM]),
    Patch(
        "skip_drafter_v1",
        "worker",
        "speed",
        [
            Target(
                _V1_RUNNER,
                [
                    "GPUModelRunner.propose_draft_token_ids(scheduler_output sampled_token_ids)",
                    "GPUModelRunner.sample_tokens",
                    "GPUModelRunner.initialize_kv_cache",
                    "GPUModelRunner._draft_probs",
                    "GPUModelRunner._draft_prob_req_ids",
                ],
                ["self.propose_draft_token_ids("],
            ),
            Target(
                "vllm.v1.spec_decode.llm_base_proposer",
                [
                    "SpecDecodeBaseProposer.build_per_group_and_layer_attn_metadata",
                    "SpecDecodeBaseProposer._greedy_sample",
                ],
            ),
        ],
        until=_LAST_WITH_V1,
    ),
    Patch(
        "quick_draft",
        "worker",
        "speed",
        [_CPU_GEMM, Target("vllm.v1.spec_decode.draft_model", ["DraftModelProposer._get_model"])],
        until=_LAST_WITH_V1,
    ),
    Patch(
        "skip_drafter_gemma4",
        "worker",
        "speed",
        [
            _V2_PROPOSES_K,
            Target(f"{_V2}.spec_decode.gemma4.speculator", ["Gemma4Speculator"]),
            Target(
                f"{_V2}.spec_decode.target_dependent_ar.speculator",
                [f"TargetDependentARSpeculator.{_PROPOSE}"],
            ),
        ],
    ),
    Patch(
        "draft_model_k",
        "worker",
        "speed",
        [
            _V2_PROPOSES_K,
            Target(
                f"{_V2}.spec_decode.standalone_ar.speculator",
                [f"StandaloneARSpeculator.{_PROPOSE}"],
                ["self.num_speculative_steps"],
            ),
        ],
        until=(0, 33),
    ),
    Patch(
        "graph_widths",
        "worker",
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
    ),
    Patch(
        "mamba_widths",
        "worker",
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
    ),
    Patch(
        "lookup_v2",
        "worker",
        "speed",
        [
            _V2_PROPOSES_K,
            Target(
                f"{_V2}.model_runner",
                [
                    "init_speculator",
                    "AsyncOutput",
                    "RequestState",
                    "GPUModelRunner.finish_requests(scheduler_output)",
                    "GPUModelRunner.add_requests(scheduler_output)",
                ],
                ["= AsyncOutput(", "= RequestState(", "max_num_reqs=self.max_num_reqs"],
            ),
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
            Target(f"{_V2}.spec_decode", ["init_speculator(vllm_config device req_states)"]),
            Target(f"{_V2}.async_utils", ["AsyncOutput.get_output"]),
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
                ["use_dense_all_token_ids: bool"],
            ),
        ],
    ),
)
