# What `make run MODEL=...` serves. N-gram drafting suits any target and needs no second model.
version: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct
drafter:
  method: ngram
  prompt_lookup_min: 3
  prompt_lookup_max: 5
