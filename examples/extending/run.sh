#!/usr/bin/env bash
# Usage: examples/extending/run.sh [PREFIX]
# Builds the examples against the shardwise that is installed, or that in PREFIX. It checks each one's gradients, and
# trains it on two ranks at stage 3 with offload. All goes into the working directory.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

cmake -S "$here" -B extending-build -DCMAKE_BUILD_TYPE=Release "-DCMAKE_PREFIX_PATH=${1-}" --log-level=WARNING
cmake --build extending-build --parallel 2
for example in own_layer own_loss own_optimizer own_unit; do
  "extending-build/$example" check
  "extending-build/$example" train "$here/config.json" --ranks 2 --set "output_dir=runs/$example"
done
