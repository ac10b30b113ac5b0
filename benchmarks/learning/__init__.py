"""`serve --learn` and swaps: what they gain, and what they cost."""
