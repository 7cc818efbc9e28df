#!/usr/bin/env bash
# Usage: tests/run.sh [CMAKE OPTIONS]
# Installs what is missing, builds shardwise with its tests, and runs them all: where there is nvcc also on the GPU
# emulator, and where there are GPUs also on those.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=launch/packages.sh
source "$root/launch/packages.sh"

install_packages "${build_packages[@]}" catch2 patchelf python3
if has_nvcc; then
  install_packages "${emulator_packages[@]}"
  install_cudnn "$root/build"
fi
configure "$root" "$root/build" -DSHARDWISE_TESTS=ON "$@"
cmake --build "$root/build" --parallel "$(nproc)"
ctest --test-dir "$root/build" --parallel "$(nproc)" --output-on-failure --no-tests=error

if capabilities=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null) && [[ -n $capabilities ]]; then
  TEST_GPUS=$(wc -l <<<"$capabilities")
  if [[ -v CUDA_VISIBLE_DEVICES ]]; then TEST_GPUS=$(tr , ' ' <<<"$CUDA_VISIBLE_DEVICES" | wc -w); fi
  TEST_BF16=yes
  if grep -q '^7' <<<"$capabilities"; then TEST_BF16=no; fi
fi
if ((${TEST_GPUS:-0} > 0)) && [[ -e $root/build/libshardwise_cuda.so ]]; then
  export TEST_GPUS TEST_BF16
  ctest --test-dir "$root/build" --build-config gpu --tests-regex '^gpu/' --output-on-failure --no-tests=error
else
  echo "No test ran on a real GPU: there is none here, or no nvcc with NCCL to build for it."
fi
