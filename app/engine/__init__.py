"""Everything that touches vLLM.

Importing this package, or `engine.installation`, does not import vLLM, which takes seconds.
"""
