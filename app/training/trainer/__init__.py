"""The trainer: examples in, a drafter's checkpoint out.

It runs as a process of its own, in an environment that has `speculators`. The command that starts
it imports only `job` and `examples`, which need no torch.
"""
