"""Chooses K, the number of tokens that the drafter proposes in a step, from the steps so far.

This package has no clock and no I/O, so a simulator can drive it. Read it in this order:

1. `step`: what the scheduler reports about a finished step.
2. `steering`: the entry point, which also lets the operator pin K.
3. `policy`: the choice of K in each step.
4. `throughput`: the expected throughput at each K, from `acceptance` and `step_time` (`kalman`).
5. `exploration`: when to try a K that is not thought to be the best.
"""

from .policy import k_values_up_to
from .steering import Steering
from .step import Step

__all__ = ["Steering", "Step", "k_values_up_to"]
