"""Our subclasses of vLLM's worker, speculator and rejection sampler, for the V2 runner."""
