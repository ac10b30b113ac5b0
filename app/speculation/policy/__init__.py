"""Choose K from observed steps. Pure Python, with no clock or I/O. See docs/controller.md.

Read `steering`, then `policy`. The subpackage `cpu` extends these modules, which never import it.
"""

from .choices import choices_up_to
from .steering import Steering
from .step import Step

__all__ = ["Steering", "Step", "choices_up_to"]
