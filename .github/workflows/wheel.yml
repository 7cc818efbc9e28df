name: wheel

on:
  push:
    tags: ['v*']
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # It keeps each wheel as an artifact of the run, and publishes nothing.
  wheel:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    timeout-minutes: 60
    strategy:
      matrix:
        python: ['3.10', '3.11', '3.12', '3.13', '3.14']
    steps:
      - run: apt-get update -qq && apt-get install -qq --yes git
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: launch/wheel.sh dist -DSHARDWISE_CUDA=ON -DSHARDWISE_CUDNN=ON -DSHARDWISE_ALL_GPUS=ON
      - run: |
          python3 -m venv /tmp/env
          /tmp/env/bin/pip install dist/*.whl
          /tmp/env/bin/shardwise train quickstart --ranks 2 --set data.train=LICENSE --set max_steps=20
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl
