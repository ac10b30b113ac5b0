"""Chooses each step's K and width while the lookup is on.

K is how many tokens the drafter proposes, and the width is how many draft tokens the target
verifies. In names, `model` is the drafter. A draft's *survival* is, for each position, the
probability that it is accepted at least that far. Read the modules in this order:

1. `planner`: what the scheduler calls in each step, and the two choices.
2. `cost_model`: the time that a step would take at each K and width.
3. `match_acceptance`: the survival of a match that the lookup has found.
4. `forecast`: the survival of a request's next draft, before its match is known.
5. `tracker`: follows each request, and teaches those two from its verified drafts.
6. `grading`: counts a step's verified and accepted tokens by their source.
7. `device_planner`: the planner for the V2 runner, which samples to stay fast in a large batch.

The scheduler plans from stale matches. On the V2 runner the lookup runs on the device, so its
result arrives only with the output of the step that verifies it. Under async scheduling, the next
step has been scheduled by then. *Staleness* is the age, in steps, of the newest match that is known
when a choice is made.
"""
