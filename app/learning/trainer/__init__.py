"""The trainer of `--learn`. It runs beside the engine, in the environment of `train`'s trainer.

`intake` joins the workers' rows into examples. `loop` keeps the newest aside, and trains a
`candidate` on the others, which `replay` holds. After each round, `gate` compares the candidate
with the serving weights on the examples that were kept aside. `pace` says when to work, and `link`
talks to the gateway. The models and losses are those of `training.trainer`.
"""
