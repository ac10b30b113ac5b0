"""A draft vocabulary from the traffic, for a draft model or MTP. See docs/speculation.md.

Their output head has a row for each of the target's tokens, and reading it can take longer than
all their layers. So they draft from a copy of only the rows whose tokens the target has seen most
lately, as in FR-Spec (arXiv 2502.14856) but with no fixed list. The target keeps its whole head.

In the API process, `plan` says how many rows are kept. In the worker, `worker` notes each step's
tokens, and `rows` keeps the copy.
"""
