name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # Everything that needs no GPU: the CPU back end, the emulator, the linters and the sanitizers.
  cpu:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    timeout-minutes: 90
    steps:
      - run: apt-get update -qq && apt-get install -qq --yes git
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD" && .ci/run
      # A unity build can hide a missing include.
      - run: cmake --preset dev -B build-dev && cmake --build build-dev

  # A runner with the CUDA toolkit, NCCL and a GPU of 16 GB or more. Pull requests do not reach it.
  gpu:
    if: github.event_name == 'push'
    runs-on: [self-hosted, linux, gpu-16gb]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: tests/run.sh -DSHARDWISE_CUDA=ON
      - run: tests/gpu/check.sh --minutes 40
      - if: always()
        run: cat gpu-report.txt
