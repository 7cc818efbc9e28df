#!/usr/bin/env bash
# Usage: tests/fuzz/run.sh [SECONDS] [LIBFUZZER OPTIONS]
# Builds the fuzzer, and runs it on every parser. Its corpus, and any input that fails, stay in build-fuzz/.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
# shellcheck source=launch/packages.sh
source launch/packages.sh

install_packages "${build_packages[@]}" catch2 clang-19 libclang-rt-19-dev libomp-19-dev
cmake --preset fuzz --log-level=WARNING
cmake --build --preset fuzz
mkdir -p build-fuzz/corpus
build-fuzz/tests/fuzzer "-max_total_time=${1:-60}" -timeout=20 -verbosity=0 -print_final_stats=1 \
  -artifact_prefix=build-fuzz/ "${@:2}" build-fuzz/corpus
