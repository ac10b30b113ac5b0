"""The benchmark of `num_speculative_tokens: auto`. docs/performance.md has the method."""
