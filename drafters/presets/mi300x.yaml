# The settings and figures of "Exploring Speculative Decoding in vLLM on AMD GPUs" (AMD and
# Embedded LLM, vLLM blog, 2026-08-23), model-transcribed.
#
# K is the one with the best geometric mean over GSM8K, MATH500 and HumanEval. `speedup` is the
# range over those three at that K, and `speedup_any_k` the range over the whole sweep.
# `opt_in` names what the published run had and a preset never sets.

- name: gemma-4-26b-a4b-it
  model: google/gemma-4-26B-A4B-it
  environment: {VLLM_USE_V2_MODEL_RUNNER: "1"}
  engine: &gemma
    tensor_parallel_size: 2
    language_model_only: true
    reasoning_parser: gemma4
    enable_auto_tool_choice: true
    tool_call_parser: gemma4
    max_num_batched_tokens: 16384
    max_model_len: 32768
  opt_in: [gemma-template]
  drafters:
    - drafter: {method: gemma4-mtp, model: google/gemma-4-26B-A4B-it-assistant, num_speculative_tokens: 5}
      speedup: [2.59, 2.83]
      speedup_any_k: [1.68, 2.83]
    - drafter: {method: eagle3, model: RedHatAI/gemma-4-26B-A4B-it-speculator.eagle3, num_speculative_tokens: 4}
      engine: {gpu_memory_utilization: 0.8}
      opt_in: [remote-code]
      speedup: [2.16, 2.27]
      speedup_any_k: [1.51, 2.27]
    - drafter: {method: dflash, model: z-lab/gemma-4-26B-A4B-it-DFlash, num_speculative_tokens: 7, attention_backend: TRITON_ATTN}
      engine: {attention_backend: TRITON_ATTN, gpu_memory_utilization: 0.8}
      opt_in: [remote-code]
      speedup: [2.70, 2.87]
      speedup_any_k: [2.12, 2.87]

- name: gemma-4-31b-it
  model: google/gemma-4-31B-it
  engine: *gemma
  opt_in: [remote-code]
  drafters:
    - drafter: {method: gemma4-mtp, model: google/gemma-4-31B-it-assistant, num_speculative_tokens: 4}
      opt_in: [gemma-template]
      speedup: [1.97, 2.20]
      speedup_any_k: [1.46, 2.20]
    - drafter: {method: eagle3, model: RedHatAI/gemma-4-31B-it-speculator.eagle3, num_speculative_tokens: 5}
      speedup: [1.79, 2.12]
      speedup_any_k: [1.43, 2.12]
    - drafter: {method: dflash, model: z-lab/gemma-4-31B-it-DFlash, num_speculative_tokens: 7, attention_backend: TRITON_ATTN}
      engine: {attention_backend: TRITON_ATTN, gpu_memory_utilization: 0.85}
      speedup: [1.95, 2.34]
      speedup_any_k: [1.53, 2.34]
    - drafter: {method: dspark, model: RedHatAI/gemma-4-31B-it-speculator.dspark, num_speculative_tokens: 7, attention_backend: TRITON_ATTN}
      engine: {attention_backend: TRITON_ATTN, gpu_memory_utilization: 0.85}
      speedup: [1.82, 2.20]
      speedup_any_k: [1.32, 2.20]

- name: qwen3-8b
  model: Qwen/Qwen3-8B
  engine: {max_model_len: 4096, gpu_memory_utilization: 0.85}
  opt_in: [remote-code]
  drafters:
    - drafter: {method: eagle3, model: RedHatAI/Qwen3-8B-Thinking-speculator.eagle3, num_speculative_tokens: 7}
      speedup: [0.88, 1.17]
      speedup_any_k: [0.44, 1.18]
    - drafter: {method: dflash, model: z-lab/Qwen3-8B-DFlash-b16, num_speculative_tokens: 11}
      engine: {max_num_batched_tokens: 16384}
      speedup: [1.08, 1.27]
      speedup_any_k: [0.99, 1.27]
    - drafter: {method: dspark, model: deepseek-ai/dspark_qwen3_8b_block7, num_speculative_tokens: 7}
      engine: {max_num_batched_tokens: 16384}
      speedup: [1.15, 1.63]
      speedup_any_k: [0.73, 1.63]

- name: qwen3.5-27b
  model: Qwen/Qwen3.5-27B
  engine: {tensor_parallel_size: 2, max_num_batched_tokens: 32768}
  opt_in: [remote-code]
  drafters:
    - drafter: {method: mtp, num_speculative_tokens: 4}
      speedup: [1.62, 1.66]
      speedup_any_k: [1.10, 1.71]
    - drafter: {method: dflash, model: z-lab/Qwen3.5-27B-DFlash, num_speculative_tokens: 11}
      speedup: [1.40, 1.65]
      speedup_any_k: [1.22, 1.65]

- name: qwen3.5-122b-a10b
  model: Qwen/Qwen3.5-122B-A10B
  engine: {tensor_parallel_size: 4, max_num_batched_tokens: 32768}
  opt_in: [remote-code]
  drafters:
    - drafter: {method: mtp, num_speculative_tokens: 7}
      speedup: [1.85, 2.20]
      speedup_any_k: [1.02, 2.20]
    - drafter: {method: dflash, model: z-lab/Qwen3.5-122B-A10B-DFlash, num_speculative_tokens: 7}
      speedup: [1.58, 1.78]
      speedup_any_k: [0.94, 1.78]

- name: qwen3.6-27b
  model: Qwen/Qwen3.6-27B
  environment: {VLLM_USE_V2_MODEL_RUNNER: "1"}
  engine: {tensor_parallel_size: 2, max_num_batched_tokens: 32768}
  drafters:
    - drafter: {method: mtp, num_speculative_tokens: 5}
      opt_in: [remote-code]
      speedup: [1.60, 1.78]
      speedup_any_k: [1.19, 1.78]
    - drafter: {method: dflash, model: z-lab/Qwen3.6-27B-DFlash, num_speculative_tokens: 11}
      speedup: [1.39, 1.59]
      speedup_any_k: [1.21, 1.59]

- name: qwen3.6-35b-a3b
  model: Qwen/Qwen3.6-35B-A3B
  environment: {VLLM_ROCM_USE_AITER: "1"}
  engine:
    tensor_parallel_size: 2
    reasoning_parser: qwen3
    enable_auto_tool_choice: true
    tool_call_parser: qwen3_xml
    mm_encoder_tp_mode: data
    max_num_batched_tokens: 16384
  opt_in: [remote-code]
  drafters:
    - drafter: {method: mtp, num_speculative_tokens: 6, moe_backend: triton}
      speedup: [1.28, 1.49]
      speedup_any_k: [0.87, 1.49]
    - drafter: {method: dflash, model: z-lab/Qwen3.6-35B-A3B-DFlash, num_speculative_tokens: 7}
      speedup: [1.84, 2.06]
      speedup_any_k: [1.49, 2.06]

- name: kimi-k2.5
  model: moonshotai/Kimi-K2.5
  environment: {VLLM_ROCM_USE_AITER: "1"}
  engine:
    tensor_parallel_size: 4
    language_model_only: true
    reasoning_parser: kimi_k2
    enable_auto_tool_choice: true
    tool_call_parser: kimi_k2
  opt_in: [remote-code, int4-all-reduce]
  drafters:
    - drafter: {method: eagle3, model: lightseekorg/kimi-k2.5-eagle3-mla, num_speculative_tokens: 4}
      speedup: [2.16, 2.33]
      speedup_any_k: [1.51, 2.33]
    - drafter: {method: dflash, model: z-lab/Kimi-K2.5-DFlash, num_speculative_tokens: 7}
      speedup: [2.37, 2.68]
      speedup_any_k: [2.01, 2.68]

- name: minimax-m3-mxfp8
  model: MiniMaxAI/MiniMax-M3-MXFP8
  gpu: MI355X
  environment:
    VLLM_ROCM_USE_AITER: "1"
    VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS: "1"
    VLLM_ROCM_USE_AITER_MOE: "1"
    VLLM_USE_BREAKABLE_CUDAGRAPH: "0"
  engine:
    tensor_parallel_size: 8
    block_size: 128
    attention_config.indexer_kv_dtype: fp8
    linear_backend: emulation
    attention_backend: TRITON_ATTN
    language_model_only: true
    reasoning_parser: minimax_m3
    enable_auto_tool_choice: true
    tool_call_parser: minimax_m3
  opt_in: [int4-all-reduce]
  drafters:
    - drafter: {method: eagle3, model: Inferact/MiniMax-M3-EAGLE3, num_speculative_tokens: 4, attention_backend: TRITON_ATTN}
      speedup: [1.82, 2.09]
      speedup_any_k: [1.31, 2.09]
