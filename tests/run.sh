#!/usr/bin/env bash
# Usage: tests/run.sh [CMAKE OPTIONS]
# Installs what is missing, builds shardwise with its tests, and runs them all.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=launch/packages.sh
source "$root/launch/packages.sh"

install_packages "${build_packages[@]}" catch2
configure "$root" "$root/build" -DSHARDWISE_TESTS=ON "$@"
cmake --build "$root/build" --parallel "$(nproc)"
ctest --test-dir "$root/build" --parallel "$(nproc)" --output-on-failure --no-tests=error
