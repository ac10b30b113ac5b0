"""Drafts that are looked up in text, and how they join a model's. See docs/lookup.md."""
