"""The scheduler that steers K and the lookup. This runs in the engine core."""
