"""`draftgate train`: from a workload to a drafter's checkpoint.

A run takes these steps, and `pipeline` calls the second to the fifth. `folder` saves the state
after each, so the same command resumes an interrupted run.

1. `checkpoints` chooses the method, and checks that the models suit it.
2. `collect` reads the workload into `requests`. Recorded answers become examples at once.
3. The trainer estimates its needs, and `resources` refuses a job that does not fit the machine.
4. `generate` starts the target, which answers the requests that have no answer yet.
5. `trainer` trains until the budget is spent, and writes the checkpoint.
6. The command compares the new drafter as `tune` does, and `report` describes the result.

The trainer is a child process (`trainer_process`) with a Python environment of its own
(`environment`). It imports this file, so this file must import nothing.
"""
