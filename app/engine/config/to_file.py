"""Kept until its importers use `engine.config.arguments`."""

from .arguments import flags_as_options as flags_as_options
