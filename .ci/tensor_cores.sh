#!/usr/bin/env bash
# Usage: .ci/tensor_cores.sh FOLDER MODULE
# Fails unless all twelve flash kernels have tensor-core instructions for sm_80. FOLDER has cuobjdump and nvdisasm.
set -euo pipefail
PATH=$1:$PATH
cuobjdump --dump-sass --gpu-architecture sm_80 "$2" | awk '
  /Function :/ { kernel = $3; if (kernel ~ /flash_attention/) count[kernel] = 0 }
  /HMMA\.16816\.F32/ { count[kernel]++ }
  END {
    for (kernel in count) if (count[kernel] > 0) found++
    print found + 0 " of " length(count) " flash kernels have HMMA instructions"
    exit found != 12 || length(count) != 12
  }'
