name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: fast
            command: make test-fast
          - name: engine
            command: make test ARGS=tests/engine
          - name: deploy
            command: make test-deploy
    env:
      PYTEST_ADDOPTS: --durations=20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements/cpu.lock
      - uses: actions/cache@v4
        if: matrix.name == 'engine'
        with:
          path: ~/.cache/huggingface/hub
          key: smollm2-instruct
      - run: ${{ matrix.command }}
