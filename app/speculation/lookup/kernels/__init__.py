"""The lookup on the V2 runner, as Triton kernels that give the same drafts as `search.Search`.

`tables` owns the buffers on the device, and launches the kernels of `indexing` and `kernel`.
`selftest` checks them on a user's machine for `draftgate gpu-test`, with `parity` and `replay`.
"""
