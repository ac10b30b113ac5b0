"""Patches in each worker process."""
