"""The lookup with no engine: recorded answers replayed, and its own time."""
