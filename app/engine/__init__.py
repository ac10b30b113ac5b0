"""vLLM in the API process. `engine` is the entry point, and calls the packages beside it.

Importing this package alone does not import vLLM, which takes seconds.
"""
