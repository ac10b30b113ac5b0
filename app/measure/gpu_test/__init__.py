"""`draftgate gpu-test`: try Draftgate on a new machine, and write one file for a bug report.

A run is a list of stages. `harness` runs each and starts its servers, and `report` writes the file.
The stages of `kernels` come first. Then come those of `online`, for a real deployment, or those of
`offline`, which makes its own checkpoints. Both use `verify`'s checks, and end with a `race`.
"""
