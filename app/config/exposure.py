"""Kept until its importers use `config.keys`."""

from .keys import is_loopback as is_loopback
from .keys import lacks_required_key as lacks_required_key
