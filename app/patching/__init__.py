"""What all our patches and subclasses of vLLM share: a declaration, and its check."""
