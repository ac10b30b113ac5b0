"""Draftgate: an OpenAI-compatible gateway for speculative decoding on vLLM."""
