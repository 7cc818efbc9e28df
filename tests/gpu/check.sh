#!/usr/bin/env bash
# Checks all that only a real GPU can show, within a few minutes. --help describes the sections.
# It runs from a bundle. Started in a checkout, it packs the finished build into one.
set -euo pipefail
self=$(realpath "${BASH_SOURCE[0]}")
here=${self%/*}
bundle=${here%/tests/gpu}

# The turns, in their order. The sections of one turn run side by side: they are not timed, and use no NCCL. PyTorch's
# cold compiles come last.
turns=(selftest limits speed cudnn savings 'kernels fixtures' 'recipe sanitizer' nccl calibrate ncu bridge race)
# The share of the time that a section may take at most.
declare -A percent=([selftest]=10 [limits]=10 [speed]=15 [cudnn]=20 [savings]=20 [kernels]=20 [fixtures]=20 [recipe]=15
  [sanitizer]=15 [nccl]=20 [calibrate]=10 [ncu]=10 [bridge]=20 [race]=100)
with_figures=' limits speed cudnn savings race '
skipped_status=77

usage() {
  cat <<END
Usage: $0 [--report FILE] [--minutes N] [--tiny] [SECTION...]

  --report FILE  default: gpu-report.txt. Each section's log grows in the folder FILE.logs while it runs
  --minutes N    end after so long, keeping what has been found (default: 9)
  --tiny         tiny shapes and few tests, to rehearse on the emulator; PyTorch then runs on the CPU

The sections, in their order. Without any on the command line, all of them run.

  selftest   runs shardwise selftest on one GPU
  limits     times each kind of kernel in a step, against the GPU's measured rates of multiplying and copying
  speed      trains GPT-2 124M, the shapes of Qwen2.5 0.5B and 1.5B (which needs 48 GB), and short chat rows
  cudnn      races cuDNN's attention against ours at T 1024 and T 8192, and tests it
  savings    times recompute at T 8192, an offloaded optimizer, and QLoRA of Llama 8B's shape and of experts with DeltaNet
  kernels    tests every kernel against plain loops in double precision
  fixtures   trains the tests' small models, and compares them with PyTorch's stored results
  recipe     trains the BERT-large recipe at its full shape, within what a 16 GB card leaves
  sanitizer  runs a tiny model under compute-sanitizer's memcheck, racecheck and synccheck
  nccl       runs selftest and the tests that need several ranks, and times GPT-2 on 1, 2, 4 and 8 GPUs. With too few
             GPUs the ranks share them, which tests the collectives but not their speed
  calibrate  writes the GPU's hardware file beside the logs
  ncu        profiles each of our kernels once with Nsight Compute, and leaves the GPU's clocks alone
  bridge     trains four tiny models of transformers through the bridge, and compares them with PyTorch on the CPU. It
             needs the Python package with its extras cuda and torch, in the python3 on the PATH
  race       trains the workloads of speed with compiled PyTorch, and prints the ratios. It needs torch and transformers

A section that lacks its tool is skipped, and says so. A section that fails does not stop the others, and the exit
status is then 1. A difference in the checks at start-up counts as a failure, but the section still gives its figures.
Each section may take a tenth to a fifth of the minutes, unless it is the only one, and is then killed. So give race a
run of its own if minutes are scarce, and allow a 16 GB card about 40 minutes in all.
END
  exit "$1"
}

has_cudnn() { [[ $(shardwise --version) =~ cuDNN\ [0-9\(] ]]; }

# The loader must find cuBLASLt, NCCL and cuDNN. A host may have them in PyTorch's packages, or in the toolkit.
find_nvidia_libraries() {
  local packages package folder
  [[ -e $bundle/lib/shardwise/libshardwise_cuda.so ]] && ! has_cudnn || return 0
  packages=$(python3 -c 'import nvidia; print(*nvidia.__path__, sep="\n")' 2>/dev/null) || true
  while read -r package; do
    for folder in "$package"/*/lib; do
      if [[ -n $package && -d $folder ]]; then export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder; fi
    done
  done <<<"$packages"
  has_cudnn || export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/cuda/lib64:/usr/local/cuda/lib
}

mpirun_works() { timeout --signal=KILL 20 mpirun -np 1 true </dev/null >/dev/null 2>&1; }

# mpirun needs the loopback interface. Where that is down, the check starts anew in a network namespace of its own.
get_loopback() {
  local isolated=(unshare --map-root-user --net "$bundle/libexec/with_loopback")
  export mpirun_obstacle=''
  mpirun_works && return
  if [[ ! -v CHECK_IS_ISOLATED ]] && "${isolated[@]}" true 2>/dev/null; then
    CHECK_IS_ISOLATED=1 exec "${isolated[@]}" "$self" "${arguments[@]}"
  fi
  mpirun_obstacle='mpirun does not start here. It needs the loopback interface to be up.'
}

# Kills every process that a section has started, whatever its process group, and whichever signals it catches.
end_processes_of() {
  local processes _
  for _ in {1..100}; do
    processes=$(grep -lsFxz "CHECK_MARK=$work/$1" /proc/[0-9]*/environ | cut -d/ -f3) || true
    [[ -n $processes ]] || return 0
    xargs kill -KILL <<<"$processes" 2>/dev/null || true
    sleep 0.1
  done
}

# Runs a section within its share of the time, and notes how it ended. It also ends the section if the check is killed.
supervise() {
  local began=$SECONDS status=0 outcome='' process
  local deadline=$((SECONDS + minutes * 60 * percent[$1] / 100))
  ((deadline < minutes * 60 && ${#sections[@]} > 1)) || deadline=$((minutes * 60))
  CHECK_SECTION=$1 CHECK_MARK=$work/$1 "$self" >"$logs/$1.log" 2>&1 </dev/null &
  process=$!
  while kill -0 "$process" && [[ -z $outcome ]]; do
    sleep 0.1
    ((SECONDS < deadline)) || outcome='FAILED: out of time'
    if [[ -e $work/interrupted ]] || ! kill -0 $$; then outcome='FAILED: interrupted'; fi
  done
  [[ -z $outcome ]] || kill -KILL "$process" || true
  wait "$process" || status=$?
  end_processes_of "$1"
  if [[ -z $outcome ]]; then
    case $status in
      0) outcome=passed ;;
      "$skipped_status") outcome=skipped ;;
      *) outcome="FAILED with status $status" ;;
    esac
  fi
  if [[ $outcome == passed ]] && grep -q "^warning: the GPU's result differs" "$logs/$1.log"; then
    outcome='FAILED: it ran, but a kernel differs'
  fi
  printf '%-10s %4d s  %s\n' "$1" $((SECONDS - began)) "$outcome" >"$work/$1.outcome"
  if ! kill -0 $$; then write_report; fi
} 2>/dev/null

outcomes() {
  local name
  for name in "${sections[@]}"; do cat "$work/$name.outcome" 2>/dev/null || printf '%-18s not run\n' "$name"; done
}

write_report() {
  local name
  {
    cat "$logs/host.log"
    echo
    outcomes
    for name in "${sections[@]}"; do
      [[ ! -e $logs/$name.log ]] || { printf '\n== %s\n' "$name" && cat "$logs/$name.log"; }
    done
  } >"$report"
}

show() {
  cat "$work/$1.outcome"
  case $(<"$work/$1.outcome") in
    *FAILED*) tail -n 20 "$logs/$1.log" ;;
    *skipped) tail -n 1 "$logs/$1.log" ;;
    *) [[ $with_figures != *" $1 "* ]] || grep -E '^(-- |\| |Limits|shardwise|.*tokens/s|.* x [0-9]+ .*%|.*does not fit)' "$logs/$1.log" ;;
  esac | sed 's/^/    /' || true
}

describe_host() {
  date --utc
  shardwise --version
  nvidia-smi --query-gpu=name,driver_version,memory.total,power.limit --format=csv 2>&1 || true
  grep -m 1 'model name' /proc/cpuinfo
  echo "$(nproc) hardware threads"
  if [[ -v CHECK_IS_ISOLATED ]]; then echo "The loopback interface is down, so this runs in a network namespace."; fi
  if $tiny; then echo "This is a rehearsal with tiny shapes. Its times mean nothing."; fi
}

# Also after an interruption, with what there is.
finish() {
  touch "$work/interrupted"
  wait
  write_report
  printf '\n%s\nThe report is in %s.\n' "$(outcomes)" "$report"
  rm -rf "$work"
}

run_all() {
  local turn name facts chosen
  get_loopback
  logs=$(realpath -- "$report.logs")
  mkdir -p "$logs"
  for name in "${!percent[@]}"; do rm -f "$logs/$name.log"; done
  rm -f "$logs/kernels.ncu-rep"
  work=$(mktemp -d)
  trap finish EXIT
  export users_library_path=${LD_LIBRARY_PATH-}
  find_nvidia_libraries
  describe_host 2>&1 | tee "$logs/host.log" || true
  if ! facts=$("$bundle/libexec/gpu_profile" 2>&1); then
    echo "No GPU can be used: $facts" | tee --append "$logs/host.log" >&2
    exit 1
  fi
  read -r gpus gpu_mib precision capability <<<"$facts"
  export work logs tiny gpus gpu_mib precision capability SHARDWISE_CACHE=$work/cache
  export TEST_DEVICE=cuda TEST_GPUS=$gpus TEST_BF16=no TEST_FIXTURES=$bundle/tests/fixtures
  export TEST_PROGRAM=$bundle/bin/shardwise TEST_MPIRUN=$bundle/bin/mpirun
  if [[ $precision == bf16 ]]; then TEST_BF16=yes; fi
  # A false alarm of the start-up comparison must not cost the figures. supervise() still counts it as a failure.
  export SHARDWISE_KERNEL_CHECK=warn

  for turn in "${turns[@]}"; do
    ((SECONDS < minutes * 60)) || break
    chosen=()
    for name in $turn; do [[ " ${sections[*]} " != *" $name "* ]] || chosen+=("$name"); done
    set -m # in process groups of their own, the supervisors outlast a signal to this one's
    for name in "${chosen[@]}"; do supervise "$name" & done
    set +m
    wait
    write_report
    for name in "${chosen[@]}"; do show "$name"; done
  done
  [[ $(outcomes) != *FAILED* && $(outcomes) != *'not run'* ]]
}

# It installs and builds nothing: a host with a GPU may have neither the packages nor the minutes for that.
run_from_checkout() {
  if [[ ! -x $bundle/build/tests/gpu_profile ]]; then
    cat >&2 <<END
error: this checkout has no finished build with the GPU tests. On any host with the CUDA toolkit, and no need of a GPU:
         launch/bundle.sh --tests shardwise.tar.gz
       Then here:
         tar xf shardwise.tar.gz && shardwise/tests/gpu/check.sh
END
    exit 2
  fi
  unpacked=$(mktemp -d)
  trap 'rm -rf "$unpacked"' EXIT
  "$bundle/launch/bundle.sh" --tests --build "$bundle/build" "$unpacked/bundle.tar.gz"
  tar --extract --file "$unpacked/bundle.tar.gz" --directory "$unpacked"
  "$unpacked/shardwise/tests/gpu/check.sh" "${arguments[@]}"
}

if [[ -v CHECK_SECTION ]]; then
  # shellcheck source=tests/gpu/sections.sh
  source "$here/sections.sh"
  "section_$CHECK_SECTION"
  exit
fi

arguments=("$@") sections=() report=gpu-report.txt minutes=9 tiny=false
while (($# > 0)); do
  case $1 in
    --report | --minutes)
      (($# > 1)) || usage 2 >&2
      printf -v "${1#--}" %s "$2"
      shift
      ;;
    --tiny) tiny=true ;;
    -h | --help) usage 0 ;;
    *)
      [[ -n $1 && -n ${percent[$1]-} ]] || usage 2 >&2
      sections+=("$1")
      ;;
  esac
  shift
done
[[ $minutes =~ ^[1-9][0-9]*$ ]] || usage 2 >&2
((${#sections[@]} > 0)) || read -ra sections <<<"${turns[*]}"

if [[ -e $bundle/launch/bundle.sh ]]; then
  run_from_checkout
else
  export PATH=$bundle/bin:$PATH OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  run_all
fi
