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
mkdir 'any folder' tools stuck
tar --extract --file bundle.tar.gz --directory 'any folder'
check='any folder/shardwise/tests/gpu/check.sh'

# The emulator itself finds what compute-sanitizer would, so the stand-ins for NVIDIA's tools only pass over the options.
cat >tools/compute-sanitizer <<'END'
#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift 2; done
exec "$@"
END
chmod +x tools/compute-sanitizer
cp tools/compute-sanitizer tools/ncu
export PATH=$scratch/tools:$PATH EMULATED_GPUS=1 TMPDIR=$scratch

status=0
EMULATED_SM=90 "$check" --tiny --minutes 60 --report report >printed || status=$?
cat printed
((status == 0))
[[ $(grep -cE '^[a-z]+ +[0-9]+ s  passed$' report) -ge 12 ]]
[[ $(grep -cE '^(bridge|race) .* (passed|skipped)$' report) == 2 ]]
[[ $(grep -c '^All tests passed ([1-9]' report) == 5 ]]
grep -q matrix_flops report.logs/hardware.json
[[ $(grep -cE '^ +shardwise: .* tokens/s' printed) -ge 4 && $(grep -cE '^ +cudnn +1 .*%' printed) == 3 ]]
grep -q '| attention, backward |' printed
grep -qE '^ +cpu +1 .*%' printed

echo "== a difference in the start-up comparison is a failure, and costs no figures"
if EMULATED_DEFECT=products EMULATED_SM=75 "$check" --tiny --minutes 30 --report broken selftest recipe cudnn limits >printed; then false; fi
grep -q '^selftest .* FAILED with status 1' broken
grep -q '^recipe .* FAILED: it ran, but a kernel differs' broken
grep -q "differs from the CPU's" broken
grep -q '^cudnn .* skipped' broken
grep -q '^limits .* passed' broken
grep -q '^    Trained 6 steps' printed

echo "== a section fails if none of its tests runs"
tests='any folder/shardwise/libexec/kernels_tests'
mv "$tests" real_tests
printf '#!/bin/sh\nexec "%s" "no such case"\n' "$scratch/real_tests" >"$tests"
chmod +x "$tests"
if "$check" --tiny --report empty kernels >/dev/null; then false; fi
grep -q '^kernels .* FAILED' empty

# Two ranks under an mpirun in a session of its own, which train for ever. SIGTERM would only make them save.
cat >stuck/compute-sanitizer <<'END'
#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift 2; done
echo $PPID >section
EMULATED_GPUS=2 setsid "$@" --set device=cpu --set max_steps=100000000 --set logging_steps=100 --ranks 2
END
chmod +x stuck/compute-sanitizer
survivors() { grep -lsFz "CHECK_MARK=$scratch/" /proc/[0-9]*/environ || true; }
wait_until() {
  local _
  for _ in {1..600}; do
    if "$@"; then return; fi
    sleep 0.1
  done
  return 1
}
# start_stuck REPORT MINUTES. It returns once the log shows a step. The other section limits this one to its share.
start_stuck() {
  PATH=$scratch/stuck:$PATH setsid "$check" --tiny --minutes "$2" --report "$1" sanitizer ncu >/dev/null &
  wait_until grep -qs '^step ' "$1.logs/sanitizer.log"
  [[ -n $(survivors) ]]
}
check_ended() {
  if wait $!; then false; fi
  wait_until grep -qs "^sanitizer .* $2" "$1"
  wait_until grep -q '^step ' "$1"
  [[ -z $(survivors) ]]
}

echo "== a section that is stuck leaves its log and no process"
start_stuck timed_out 2
check_ended timed_out 'FAILED: out of time'
grep -q '^== ncu' timed_out

echo "== so does one that is killed"
start_stuck killed 30
kill -KILL "$(<section)"
check_ended killed 'FAILED with status 137'

for signal in TERM KILL; do
  echo "== and one whose whole check gets SIG$signal"
  start_stuck "ended_by_$signal" 30
  kill "-$signal" -- "-$!"
  check_ended "ended_by_$signal" 'FAILED: interrupted'
done

echo "== it brings up a loopback interface of its own"
if unshare --map-root-user --net true; then
  EMULATED_GPUS=2 unshare --map-root-user --net "$check" --tiny --minutes 30 --report isolated nccl >/dev/null
  grep -q 'network namespace' isolated
  grep -q '^nccl .* passed' isolated
  grep -qE '^3 +2 .*%' isolated
else
  echo "Skipped: this host allows no network namespace."
fi

echo "== it says why there is no GPU"
if EMULATED_GPUS=0 "$check" --report none >/dev/null; then false; fi
grep -q '^No GPU can be used: .*no CUDA-capable device' none

echo "== in a checkout without a build, it installs nothing"
mkdir -p checkout/{launch,tests}
cp -r "$root/tests/gpu" checkout/tests
touch checkout/launch/bundle.sh
if checkout/tests/gpu/check.sh 2>printed; then false; fi
grep -q 'launch/bundle.sh --tests' printed
