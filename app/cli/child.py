"""`draftgate serve` as `tune` and `verify` start it: it dies with them, however they end."""

import os

from ..measure.launch.child import attach_to_launcher
from .main import entry_point

if __name__ == "__main__":
    attach_to_launcher(os.kill)  # The gateway's reaper then ends the engine.
    entry_point()
