"""Judge a deployment from its checkpoints' files, without vLLM.

`check` runs the rules that say whether a drafter fits its target. `features` decides whether K is
steered and whether the lookup runs, from the description in `facts`. The engine calls it too.
"""
