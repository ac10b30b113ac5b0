"""What speculation changes in vLLM, and the private names that it relies on for that.

`platform` says when each of a worker's applies.
"""

from . import drafting, scheduling, weights

PATCHES = scheduling.PATCHES | drafting.PATCHES | weights.PATCHES
