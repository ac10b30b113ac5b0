"""The scheduler that steers K and the lookup. This package runs in the engine core.

`scheduler` subclasses vLLM's and calls `controller` in each step. All that only a CPU runs is in
`cpu`, as subclasses.
"""
