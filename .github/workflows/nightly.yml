# The suites that tests/suites.py leaves out of the workflow `test`.
name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  slow:
    name: ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        target: [test-slow, test-deploy]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements/cpu.lock
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: smollm2-instruct
      - run: make ${{ matrix.target }} ARGS=--durations=20
