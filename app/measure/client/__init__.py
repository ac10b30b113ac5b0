"""Send load to an OpenAI-compatible server, and read its counters."""
