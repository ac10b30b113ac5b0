# Exported by the code of commit 611b8a1, with every key of that schema. Do not edit it.
version: 1
preset: qwen3.6-27b-dflash
model: Qwen/Qwen3.6-27B
drafter:
  method: dflash
  model: z-lab/Qwen3.6-27B-DFlash
  num_speculative_tokens: auto
  max_speculative_tokens: 15
  attention_backend: TRITON_ATTN
engine:
  tensor_parallel_size: 2
  max_num_batched_tokens: 32768
  served_model_name:
  - qwen
  - équipe
  gpu_memory_utilization: 0.85
  enable_prefix_caching: false
  compilation_config:
    cudagraph_capture_sizes:
    - 1
    - 2
    - 4
  max_num_queued_reqs: 512
server:
  host: 0.0.0.0
  port: 8001
  metrics_window: 120
  skip_check: true
  api_key_file: keys.txt
  close_metrics: true
  max_body_bytes: 8388608
  max_json_depth: 32
  max_json_items: 100000
  max_n: 8
  max_prompts: 16
  max_prompt_chars: 500000
  client_timeout: 30
  stall_timeout: 600
  log_format: json
