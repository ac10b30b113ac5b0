# Pairs from vLLM's recipes (github.com/vllm-project/recipes) and from z-lab, model-transcribed.
# Those pages give no speed-up.
#
# The target's settings are its recipe's for `gpu`. No attention backend is named, so that each
# preset suits both ROCm and CUDA. A pair's `source` is the target's unless it has its own.

- name: llama-3.1-8b-instruct
  model: meta-llama/Llama-3.1-8B-Instruct
  source: https://github.com/vllm-project/recipes/blob/main/models/meta-llama/Llama-3.1-8B-Instruct.yaml
  gpu: MI300X
  environment: {VLLM_ROCM_USE_AITER: "1"}
  engine: {tensor_parallel_size: 1}
  drafters:
    # As in z-lab's own command for vLLM, K is the whole block but for its anchor.
    - drafter: {method: dflash, model: z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat, num_speculative_tokens: 9}
      engine: {max_num_batched_tokens: 32768}
      source: https://github.com/z-lab/dflash

- name: deepseek-v3.2
  model: deepseek-ai/DeepSeek-V3.2
  source: https://github.com/vllm-project/recipes/blob/main/models/deepseek-ai/DeepSeek-V3.2.yaml
  gpu: H200
  engine:
    tensor_parallel_size: 8
    kernel_config.enable_flashinfer_autotune: false
    tokenizer_mode: deepseek_v32
    reasoning_parser: deepseek_v3
    enable_auto_tool_choice: true
    tool_call_parser: deepseek_v32
  opt_in: [remote-code]
  drafters:
    - drafter: {method: mtp, num_speculative_tokens: 3}

- name: deepseek-v4-flash
  model: deepseek-ai/DeepSeek-V4-Flash
  source: https://github.com/vllm-project/recipes/blob/main/models/deepseek-ai/DeepSeek-V4-Flash.yaml
  gpu: MI355X
  environment: {VLLM_ROCM_USE_AITER: "1"}
  engine:
    tensor_parallel_size: 4
    kv_cache_dtype: fp8
    block_size: 256
    distributed_executor_backend: mp
    gpu_memory_utilization: 0.9
    max_num_seqs: 512
    max_num_batched_tokens: 8192
    compilation_config.mode: 3
    compilation_config.cudagraph_mode: FULL_DECODE_ONLY
    tokenizer_mode: deepseek_v4
    reasoning_parser: deepseek_v4
    enable_auto_tool_choice: true
    tool_call_parser: deepseek_v4
  opt_in: [remote-code]
  drafters:
    - drafter: {method: mtp, num_speculative_tokens: 2}

- name: glm-4.7-fp8
  model: zai-org/GLM-4.7-FP8
  source: https://github.com/vllm-project/recipes/blob/main/models/zai-org/GLM-4.7.yaml
  gpu: H200
  engine:
    tensor_parallel_size: 4
    reasoning_parser: glm45
    enable_auto_tool_choice: true
    tool_call_parser: glm47
  drafters:
    - drafter: {method: mtp, num_speculative_tokens: 1}

- name: glm-5.1-fp8
  model: zai-org/GLM-5.1-FP8
  source: https://github.com/vllm-project/recipes/blob/main/models/zai-org/GLM-5.1.yaml
  gpu: H200
  engine:
    tensor_parallel_size: 8
    chat_template_content_format: string
    reasoning_parser: glm47
    enable_auto_tool_choice: true
    tool_call_parser: glm47
  drafters:
    - drafter: {method: mtp, num_speculative_tokens: 3}

# The recipe names FLASH_ATTN_MLA, which is vLLM's first choice on an H200 and is not for ROCm.
- name: mistral-small-4-119b
  model: mistralai/Mistral-Small-4-119B-2603
  source: https://github.com/vllm-project/recipes/blob/main/models/mistralai/Mistral-Small-4-119B-2603.yaml
  gpu: H200
  engine:
    tensor_parallel_size: 2
    max_model_len: 262144
    gpu_memory_utilization: 0.8
    max_num_seqs: 128
    max_num_batched_tokens: 16384
    reasoning_parser: mistral
    enable_auto_tool_choice: true
    tool_call_parser: mistral
  drafters:
    - drafter: {method: eagle, model: mistralai/Mistral-Small-4-119B-2603-eagle, num_speculative_tokens: 3, max_model_len: 65536}

- name: gpt-oss-20b
  model: openai/gpt-oss-20b
  source: https://github.com/z-lab/dflash
  gpu: H200
  engine:
    tensor_parallel_size: 1
    enable_auto_tool_choice: true
    tool_call_parser: openai
  drafters:
    - drafter: {method: dflash, model: z-lab/gpt-oss-20b-DFlash, num_speculative_tokens: 7}
      engine: {max_num_batched_tokens: 32768}
