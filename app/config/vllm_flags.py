"""Kept until its importers use `config.flags`."""

from .flags import engine_options as engine_options
