"""API keys: their file, who may use which route, their limits and their metrics."""
