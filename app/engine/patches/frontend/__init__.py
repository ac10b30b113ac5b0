"""Patches in the API process."""
