name: GPU

# Not on pull requests: a self-hosted runner must not run code from forks.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cuda:
    runs-on: [self-hosted, linux, cuda]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Test, and fail if PyTorch sees no GPU
        run: scripts/test --require-gpu
      - name: Test again with the option that is off by default
        run: scripts/test --require-gpu --option overlap_launches
      - name: Race the kernels
        run: .venv/bin/python -m benchmarks.race
      - name: Race the models
        run: .venv/bin/python -m benchmarks.model_race
