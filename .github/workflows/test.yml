name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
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
      - run: .ci/run
