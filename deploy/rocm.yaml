# What `docker compose up` serves with no edits. It is ungated, and fits one GPU.
version: 1
preset: qwen3-8b-dspark
