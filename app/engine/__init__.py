"""Everything that touches vLLM.

Importing this package, or `app.engine.installation`, does not import vLLM, which takes seconds.
"""
