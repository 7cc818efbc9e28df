#!/usr/bin/env bash
# Usage: tests/fuzz/run.sh [SECONDS] [LIBFUZZER OPTIONS]
# Builds the fuzzer, and runs it on every parser. Its corpus, and any input that fails, stay in build-asan/.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
# shellcheck source=launch/packages.sh
source launch/packages.sh

install_packages "${build_packages[@]}" catch2 "${sanitizer_packages[@]}"
cmake --preset asan --log-level=WARNING
cmake --build --preset asan --target fuzzer
mkdir -p build-asan/corpus
build-asan/tests/fuzzer "-max_total_time=${1:-60}" -timeout=20 -verbosity=0 -print_funcs=0 -print_final_stats=1 \
  -artifact_prefix=build-asan/ "${@:2}" build-asan/corpus
