"""`gpu-test --offline`: the stages that make their own checkpoints, and so need no network."""
