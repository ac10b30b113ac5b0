"""All that serves only a CPU or vLLM's V1 model runner, as subclasses and patches.

`platform` is the way in, and `speculation.platform.current` is the only place that imports it. A
GPU with vLLM 0.34 or later never loads this package.
"""
