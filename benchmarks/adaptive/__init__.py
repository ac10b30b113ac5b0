"""The benchmark of `num_speculative_tokens: auto`. docs/adaptive.md has the method."""
