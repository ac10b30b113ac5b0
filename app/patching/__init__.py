"""The means with which Draftgate extends and patches vLLM. docs/patches.md has the rules."""
