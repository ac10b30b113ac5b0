"""Kept until its importers use `config.layers`."""
