#!/usr/bin/env bash
# Usage: tests/wheel.sh BUILD [CMAKE OPTIONS]
# Builds the wheel, and tests it against BUILD's program. It then trains from it in a root that has only Python.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
trap 'echo "error: line $LINENO of $0 failed." >&2' ERR
build=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# shellcheck source=launch/packages.sh
source "$root/launch/packages.sh"
install_packages chromium
"$root/launch/wheel.sh" "$scratch" "${@:2}"
python3 -m venv "$scratch/env"
"$scratch/env/bin/pip" install --quiet --disable-pip-version-check --no-compile "$(echo "$scratch"/*.whl)[torch]" \
  -r "$root/tests/python/requirements.txt"
pytest=("$scratch/env/bin/pytest" -q -p no:cacheprovider)
TEST_PROGRAM=$build/shardwise "${pytest[@]}" "$root/tests/python" --ignore "$root/tests/python/bridge"
"$scratch/env/bin/shardwise" run --ranks 2 "${pytest[@]}" --exitfirst "$root/tests/python/bridge"

"$root/tests/python/bare_root.sh" "$scratch"/*.whl
