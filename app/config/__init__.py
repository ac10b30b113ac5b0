"""File, environment and flags, merged into one validated `Deployment`."""

from .deployment import Deployment
from .load import load_deployment

__all__ = ["Deployment", "load_deployment"]
