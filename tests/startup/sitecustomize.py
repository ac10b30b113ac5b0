"""On the PYTHONPATH of every process that a test starts, to shorten its start and its exit.

Importing vLLM makes over a million objects that are never freed. With Python's defaults the
garbage collector scans them many times over, which is a quarter of an engine's start.
"""

import atexit
import gc
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from os.path import dirname

gc.set_threshold(200_000, 50, 100)
atexit.register(gc.freeze)

# Python imports only the first module of this name, so run the one that this one hides.
if hidden := PathFinder.find_spec(__name__, [p for p in sys.path if p != dirname(__file__)]):
    hidden.loader.exec_module(module_from_spec(hidden))
