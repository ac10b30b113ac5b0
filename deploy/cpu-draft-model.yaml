# What `make run` serves.
version: 1
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
drafter:
  method: draft-model
  model: HuggingFaceTB/SmolLM2-135M-Instruct
