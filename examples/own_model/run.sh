#!/usr/bin/env bash
# Usage: examples/own_model/run.sh [PREFIX]
# Builds the example against the shardwise that is installed, or that in PREFIX. It checks the gradients, shows the
# memory for inputs as the batch grows, and trains on two ranks. All goes into the working directory.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

cmake -S "$here" -B own_model-build -DCMAKE_BUILD_TYPE=Release "-DCMAKE_PREFIX_PATH=${1-}" --log-level=WARNING
cmake --build own_model-build
own_model-build/own_model check

echo "The device's memory for inputs, on two ranks with micro-batches of 2:"
for batch in 4 8 64 512; do
  own_model-build/own_model plan "$here/config.json" --ranks 2 --set "train_batch_size=$batch" |
    awk -v batch="$batch" '$1 == "inputs" && !seen++ { print "  batch " batch ": " $2, $3 }'
done
own_model-build/own_model train "$here/config.json" --ranks 2
