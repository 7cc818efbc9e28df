#!/usr/bin/env bash
# Usage: tests/gpu/rehearse.sh BUILD
# Runs check.sh from a bundle of the emulator, so that minutes on a real GPU are not lost to a mistake in the script.
# The race has its peer only where python3 has PyTorch and transformers.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'echo "error: line $LINENO of $0 failed." >&2' ERR

"$root/launch/bundle.sh" --tests --emulated --build "$1" "$scratch/bundle.tar.gz"
cd "$scratch"
mkdir 'any folder' tools
tar --extract --file bundle.tar.gz --directory 'any folder'
check='any folder/shardwise/tests/gpu/check.sh'

# The emulator itself finds what compute-sanitizer would, so a stand-in only passes over the options.
cat >tools/compute-sanitizer <<'END'
#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift 2; done
exec "$@"
END
chmod +x tools/compute-sanitizer
export PATH=$scratch/tools:$PATH EMULATED_GPUS=1

status=0
"$check" --tiny --minutes 30 --report report || status=$?
cat report
((status == 0))
[[ $(grep -cE '^(selftest|kernels|fixtures|sanitizer|nccl|recipe|limits) .* passed$' report) == 7 ]]
grep -qE '^race .* (passed|skipped)$' report
[[ $(grep -c '^shardwise: .* tokens/s' report) == 4 ]]
grep -q '^| attention, backward |' report

echo "== it goes on after a failed section, and reports the failure"
if EMULATED_DEFECT=products EMULATED_SM=75 "$check" --tiny --report broken recipe limits; then false; fi
grep -q '^recipe .* FAILED' broken
grep -q "differs from the CPU's" broken
grep -q '^limits .* passed' broken

echo "== it says why there is no GPU"
if EMULATED_GPUS=0 "$check" --report none; then false; fi
grep -q '^No GPU can be used: .*no CUDA-capable device' none
