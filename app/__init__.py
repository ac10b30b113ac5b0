"""Draftgate: an OpenAI-compatible gateway for speculative decoding on vLLM.

This folder installs as `draftgate`, and imports as `app` in the repository. So its imports are
relative, and only a new process is given a module path that begins with `draftgate`.
"""

PACKAGE = __name__
