"""The lookup: drafts that are copied from text which the request has seen. See docs/lookup.md."""
