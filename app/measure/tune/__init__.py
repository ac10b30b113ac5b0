"""`draftgate tune` finds the fastest drafter and K for a workload, in five steps.

1. Plan. `candidates` turns the user's deployment and the options into deployments, each with the
   values of K to try, and `plan` puts them into a new `Results`.
2. Measure. `run` starts one engine at a time. On it, a few values of K take turns on the same
   requests, which is a round. `measure` sends the requests.
3. Compare. `comparison` removes the machine's changes of speed from the rounds, `objective` scores
   each setting, and `ranking` names the winner.
4. Verify. `run` starts the winner afresh, and checks its output against the baseline's.
5. Write. `conclude` sums the results up, with the `changes` to the user's deployment and the
   `groups` of requests, and `report` writes the files and the summary.

Steps 2 to 4 repeat until a winner has passed. What to do next is decided only in `decisions`,
which asks `sweep` for a candidate's next values of K and `schedule` for the time that is left.

All state is in `results`, which `folder` saves after every run. Decisions follow from that state,
so an interrupted command resumes by reading it back. Only `migration` knows about older files.

A candidate is a deployment to try, and a setting is a candidate at one K. A level is a load, such
as a concurrency, and a run measures one setting at one level. The baseline has no speculation.
"""
