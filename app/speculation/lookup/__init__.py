"""The lookup: drafts that are copied from text which the request has seen. See docs/speculation.md.

In the API process, `prediction` reads OpenAI's field and `request_args` sends it with the request.
In the engine core, `scheduling` asks `planning` for each step's K and width.
In the worker, `speculator` has `merger` join the `kernels`' matches to the drafter's tokens.
`search` is the same search in plain Python, and the reference that the kernels are tested against.
"""
