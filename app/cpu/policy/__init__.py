"""Subclasses and additions for an engine on a CPU. A default GPU deployment runs none of this.

`engine.core.cpu` is the only part of the scheduler that uses them.
"""
