"""What a CPU or the V1 runner adds to `speculation.policy` and `speculation.lookup.planning`.

- `steering` counts the drafter's time to the step that drafts.
- `host_planner` and `searches` run the lookup in the scheduler, on the V1 runner.
- `low_acceptance` drops the drafts of requests whose drafts keep failing.
- `skipping` and `drafter_prefill` choose K for a draft model that is skipped at K=0.
- `early_stop` lets that draft model end each draft early.
"""
