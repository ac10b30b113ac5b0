"""Merge a preset, a file, the environment and the flags into one validated `Deployment`.

Start at `load`. Nothing in this package imports vLLM.
"""

from .deployment import Deployment
from .load import load_deployment

__all__ = ["Deployment", "load_deployment"]
