"""Replace the drafter's weights in a running engine. See docs/learning.md.

In the API process, `checkpoint` reads a checkpoint and says whether it fits the running drafter,
and `swapper` has every worker load it, or none. In each worker, `worker` answers those calls, and
`weights` writes the new values into the tensors that the CUDA graphs already read.
"""
