#!/usr/bin/env bash
# Usage: .ci/tensor_cores.sh FOLDER OBJECT...
# Reads the flash attention kernels' machine code. FOLDER has cuobjdump and nvdisasm.
# Each must use the tensor cores (HMMA) and no local memory. At heads of 128, the forward kernel may load from shared
# memory at most 0.35 fragments for each HMMA: by LDSM, or by a 128-bit LDS for queries that do not fit its registers.
set -euo pipefail
PATH=$1:$PATH

# Three kernels at four head sizes in two types, and two of backward for a T4's small shared memory.
# On sm_75 the bf16 kernels, and the two that those replace, are never launched and compile to a trap.
declare -A expected=([sm_75]=12 [sm_80]=26 [sm_90]=26)
for architecture in sm_75 sm_80 sm_90; do
  for object in "${@:2}"; do cuobjdump --dump-sass --gpu-architecture "$architecture" "$object"; done |
    awk -v architecture="$architecture" -v expected="${expected[$architecture]}" '
      /Function :/ { kernel = $3 }
      kernel !~ /flash_.*_kernel/ { next }
      / HMMA\./ { hmma[kernel] += /HMMA\.1688/ ? 0.5 : 1 }  # Turing takes two for the work of one
      / (LDSM\.|LDS(\.U)?\.128)/ { loads[kernel]++ }
      / (LDL|STL)[. ]/ { spills++ }
      END {
        for (kernel in hmma) {
          found++
          if (kernel ~ /flash_forward_kernel.*Li128E/ && loads[kernel] / hmma[kernel] > ratio) ratio = loads[kernel] / hmma[kernel]
        }
        printf "%s: %d flash kernels use the tensor cores, with %d spills; forward at heads of 128 has %.2f loads an HMMA\n",
          architecture, found, spills, ratio
        exit found != expected || spills > 0 || ratio == 0 || ratio > 0.35
      }'
done
