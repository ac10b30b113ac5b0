"""vLLM's engine client and HTTP handlers. This runs in the API process."""
