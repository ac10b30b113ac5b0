"""`serve --learn`: train the drafter on the traffic that it serves. See docs/learning.md.

1. Before the start, `plan` finds the drafter to begin with in the `folder`, or has a new head made,
   and `memory` says what to set aside for the trainer.
2. In the API process, `selection` marks as many requests as the trainer asks for.
3. In a worker, `capture` copies their hidden states from each step, and sends them to the trainer.
4. The `trainer` is a child process (`trainer_process`). It offers a candidate that has gained.
5. `supervisor` has `swap` load that, keeps it in the folder, and undoes it if it fails `probation`.

`messages` is what the three processes send each other. The trainer imports this file in an
environment of its own, so this file must import nothing.
"""
