"""Drafting code that the patches in `patches.worker` call. This runs in each worker."""
