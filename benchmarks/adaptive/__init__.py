"""The benchmark of `num_speculative_tokens: auto`. benchmarks/README.md has the method."""
