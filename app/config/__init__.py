"""File, environment and flags, merged into one validated `Deployment`."""

from app.config.deployment import Deployment
from app.config.load import load_deployment

__all__ = ["Deployment", "load_deployment"]
