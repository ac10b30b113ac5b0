"""What makes a draft model pay on a CPU with the V1 runner.

It is skipped at K=0 (`skipping`, `runner`), and its KV cache is filled in afterwards (`backfill`).
It ends a draft that is unlikely to be accepted (`early_stop`). Its short passes run in compiled
loops (`quick`, `llama`, `kernels`).
"""
