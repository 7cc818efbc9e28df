#!/usr/bin/env bash
# Usage: .ci/tensor_cores.sh FOLDER OBJECT...
# Reads the flash attention kernels' machine code. FOLDER has cuobjdump and nvdisasm.
# Each must use the tensor cores (HMMA) and no local memory. At heads of 128, the loads from shared memory for each HMMA
# are limited to 0.4 in both backward kernels, where every LDSM and LDS counts, and to 0.35 in the forward kernel, where
# the narrow ones for dropout's keys do not.
set -euo pipefail
PATH=$1:$PATH

# Three kernels at four head sizes in two types, and one of backward for a T4's small shared memory.
# On sm_75 the bf16 kernels, and the one that that replaces, are never launched and compile to a trap.
declare -A expected=([sm_75]=12 [sm_80]=25 [sm_90]=25)
for architecture in sm_75 sm_80 sm_90; do
  for object in "${@:2}"; do cuobjdump --dump-sass --gpu-architecture "$architecture" "$object"; done |
    awk -v architecture="$architecture" -v expected="${expected[$architecture]}" '
      BEGIN { limit["forward"] = 0.35; limit["query_gradient"] = limit["key_gradient"] = 0.4 }
      /Function :/ { kernel = $3 }
      kernel !~ /flash_.*_kernel/ || /@!PT/ { next }  # that predicate is never true
      / HMMA\./ { hmma[kernel] += /HMMA\.1688/ ? 0.5 : 1 }  # Turing takes two for the work of one
      / (LDSM\.|LDS(\.U)?\.128)/ || (/ LDS[. ]/ && kernel !~ /flash_forward_kernel/) { loads[kernel]++ }
      / (LDL|STL)[. ]/ { spills++ }
      END {
        for (kernel in hmma) {
          found++
          for (pass in limit) {
            if (kernel ~ "flash_" pass "_kernel.*Li128E" && loads[kernel] / hmma[kernel] > ratio[pass])
              ratio[pass] = loads[kernel] / hmma[kernel]
          }
        }
        printf "%s: %d flash kernels use the tensor cores, with %d spills. Loads an HMMA at heads of 128:", architecture, found, spills
        printf " forward %.3f, queries %.3f, keys %.3f\n", ratio["forward"], ratio["query_gradient"], ratio["key_gradient"]
        for (pass in limit) failed += ratio[pass] == 0 || ratio[pass] > limit[pass]
        exit found != expected || spills > 0 || failed > 0
      }'
done
