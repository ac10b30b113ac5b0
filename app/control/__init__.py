"""Choose K from observed steps. Pure Python, with no clock or I/O. See docs/adaptive.md."""

from .choices import choices_up_to
from .steering import Steering
from .step import Choice, Load, Step

__all__ = ["Choice", "Load", "Steering", "Step", "choices_up_to"]
