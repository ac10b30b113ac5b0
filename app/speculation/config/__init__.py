"""From a deployment's drafter to vLLM's config. This runs in the API process."""
