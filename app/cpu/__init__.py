"""All that serves only a CPU, or vLLM's V1 model runner."""
