# What `docker compose up` serves with no edits. Both checkpoints are ungated, and fit one GPU.
# No K is given, so `auto`, the lookup and `prediction` are on. No max_model_len is given either,
# so the context is the model's own 40,960 tokens.
version: 1
model: Qwen/Qwen3-8B
drafter:
  method: dspark
  model: deepseek-ai/dspark_qwen3_8b_block7
engine:
  reasoning_parser: qwen3
  enable_auto_tool_choice: true
  tool_call_parser: hermes
  gpu_memory_utilization: 0.85
  max_num_batched_tokens: 16384
