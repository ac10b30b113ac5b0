"""The lookup on the V2 runner: Triton kernels, their tables, and their self-test."""
