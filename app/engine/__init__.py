"""Everything that touches vLLM, by the process that it runs in.

Importing this package, or `engine.installation`, does not import vLLM, which takes seconds.
"""
