"""From a `Deployment` to vLLM's config. This runs in the API process."""
