"""The trainer: it reads examples, and writes a drafter's checkpoint.

It runs in a process of its own, in an environment that has `speculators`. The command that starts
it imports only `job`, `examples` and `sizes`, which need no torch.

`methods` has each method's model and loss, and `learner` trains and evaluates one on the batches
that it is given. Neither knows of a run's files or its budget: `loop` adds those.
The trainer of `serve --learn` uses the same two.
"""
