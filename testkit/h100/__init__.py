"""A mock of an H100, on which vLLM's real CUDA build starts and serves.

torch.compile, Triton's compiler, graph capture and all host code are real. No kernel runs, so it
finds faults of the start, and a step's time on it is all the host's. It says nothing of tokens.
"""
