"""The corpus of vLLM's `suffix` drafter, divided by scope, for each model runner."""
