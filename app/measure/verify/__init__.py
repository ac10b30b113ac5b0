"""Does a drafter leave the output alone?

The candidate (with the drafter) and the reference (without) answer the same cases independently,
so one GPU can serve them in turn. Their answers are compared afterwards.
"""
