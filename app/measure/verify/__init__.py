"""`draftgate verify`: check that speculation does not change a model's output.

The candidate (with the drafter) and the reference (without) answer the same requests separately,
so one GPU can serve them in turn. `verifier` runs these steps:

1. `cases` and `sampling_options` define the requests.
2. `collect` sends them to each server.
3. `compare` judges the answers, with the tests in `greedy` and `sampled`.
4. `findings` holds the result, and `render` puts it in words.
"""
