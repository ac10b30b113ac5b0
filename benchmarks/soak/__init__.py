"""`make soak`: the evidence in docs/reliability.md."""
