"""The patches of a worker on a CPU or with the V1 runner. `cpu.platform` says when each applies.

The V1 runner has no hooks for its sampler or its drafter, so each of these replaces a function.
"""

from ...patching.patch import Patch, by_name
from ...patching.targets import Target

_V1_RUNNER = "vllm.v1.worker.gpu_model_runner"
_V1_SAMPLER = "vllm.v1.sample.rejection_sampler"
_V1_FORWARD = "RejectionSampler.forward(metadata draft_probs logits sampling_metadata)"
_CPU_GEMM = Target(
    "vllm.model_executor.layers.utils",
    ["dispatch_cpu_unquantized_gemm(layer remove_weight)"],
    ["layer.cpu_linear("],
)
_LAST_WITH_V1 = (0, 33)

PATCHES = by_name(
    Patch(
        "cpu_sampler",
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
        code="cpu.patches.sampler.apply",
    ),
    Patch(
        "options_v1",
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
        code="cpu.patches.options.apply",
    ),
    Patch(
        "min_tokens_v1",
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
        code="cpu.patches.min_tokens.apply",
    ),
    Patch(
        "split_prefill_v1",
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
        code="cpu.patches.split_prefill.apply",
    ),
    Patch(
        "cpu_lora",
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
        code="cpu.patches.lora.apply",
    ),
    Patch(
        "thinking_v1",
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
        code="cpu.patches.thinking.apply",
    ),
    Patch(
        "seeds_v1",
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
        code="cpu.patches.seeds.apply",
    ),
    Patch(
        "sampled_drafts_v1",
        "speed",
        [
            Target(
                "vllm.v1.spec_decode.llm_base_proposer",
                [
                    "SpecDecodeBaseProposer.propose(*sampling_metadata)",
                    "SpecDecodeBaseProposer._sample_draft_tokens(hidden_states sampling_metadata)",
                    "SpecDecodeBaseProposer.use_fp64_gumbel",
                ],
            ),
            Target(_V1_RUNNER, texts=["sampling_metadata=sampling_metadata,"]),
            Target(
                "vllm.v1.sample.ops.topk_topp_sampler",
                ["TopKTopPSampler.__init__(*use_fp64_gumbel)", "apply_top_k_top_p(logits k p)"],
            ),
        ],
        until=_LAST_WITH_V1,
        code="cpu.patches.sampled_drafts.apply",
    ),
    Patch(
        "suffix_scopes_v1",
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
        code="cpu.patches.suffix_scopes.apply",
    ),
    Patch("cpu_gemm", "speed", [_CPU_GEMM], code="cpu.patches.gemm.apply"),
    Patch(
        "skip_drafter_v1",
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
                    "SpecDecodeBaseProposer._sample_draft_tokens(hidden_states sampling_metadata)",
                ],
            ),
        ],
        until=_LAST_WITH_V1,
        code="cpu.draft_model.runner.apply",
    ),
    Patch(
        "quick_draft",
        "speed",
        [_CPU_GEMM, Target("vllm.v1.spec_decode.draft_model", ["DraftModelProposer._get_model"])],
        until=_LAST_WITH_V1,
        code="cpu.draft_model.quick.apply",
    ),
    Patch(
        "draft_vocabulary_v1",
        "speed",
        [
            Target(
                _V1_RUNNER,
                [
                    f"GPUModelRunner.{name}"
                    for name in ("input_ids", "execute_model_state", "get_draft_model")
                ],
            )
        ],
        until=_LAST_WITH_V1,
        hook="worker",
        code="cpu.patches.vocabulary.V1VocabularyWorker",
    ),
    Patch(
        "drafter_time_v1",
        "speed",
        [
            Target(
                _V1_RUNNER,
                ["GPUModelRunner.propose_draft_token_ids"],
                ["self.propose_draft_token_ids("],
            )
        ],
        until=_LAST_WITH_V1,
        hook="worker",
        code="cpu.patches.drafter_time.V1TimingWorker",
    ),
    Patch(
        "cpu_swap",
        "safety",
        [_CPU_GEMM, Target("vllm.compilation.backends", texts=['model_tag: str = "backbone"'])],
        hook="worker",
        code="cpu.patches.swap.RepackingWorker",
    ),
    Patch(
        "capture_v1",
        "safety",
        [
            Target(
                _V1_RUNNER,
                [
                    "ExecuteModelState.hidden_states",
                    "ExecuteModelState.aux_hidden_states",
                    "GPUModelRunner.query_start_loc",
                    "GPUModelRunner.input_ids",
                    "GPUModelRunner.positions",
                ],
            )
        ],
        until=_LAST_WITH_V1,
        hook="worker",
        code="cpu.patches.capture.V1CapturingWorker",
    ),
)
