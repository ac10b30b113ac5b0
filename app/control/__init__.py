"""Choose K from observed steps. Pure Python, with no clock or I/O. See docs/adaptive.md."""

from app.control.choices import choices_up_to
from app.control.steering import Steering
from app.control.step import Choice, Load, Step

__all__ = ["Choice", "Load", "Steering", "Step", "choices_up_to"]
