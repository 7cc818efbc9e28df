#!/usr/bin/env bash
# Checks all that only a real GPU can show, and leaves one report. docs/gpus.md describes the sections.
# It runs from a bundle. Started in a checkout, it first makes one.
set -euo pipefail
self=$(realpath "${BASH_SOURCE[0]}")
here=${self%/*}
bundle=${here%/tests/gpu}

# The untimed sections run side by side, and then the others alone. Each may take so many percent of the time, and the
# race all that is left.
untimed=(selftest kernels fixtures sanitizer nccl recipe)
timed=(limits race)
declare -A percent=([selftest]=40 [kernels]=40 [fixtures]=40 [sanitizer]=40 [nccl]=40 [recipe]=40 [limits]=15 [race]=100)
skipped_status=77

usage() {
  cat <<END
Usage: $0 [--report FILE] [--minutes N] [--tiny] [SECTION...]

  SECTION        any of: ${untimed[*]} ${timed[*]} (default: all)
  --report FILE  default: gpu-report.txt
  --minutes N    end after so long, keeping what has been found (default: 9, which suits an H100)
  --tiny         tiny shapes and few tests, to rehearse on the emulator; PyTorch then runs on the CPU
END
  exit "$1"
}

skip() {
  echo "Skipped: $*"
  exit "$skipped_status"
}

# The loader must find cuBLASLt and NCCL. A host without them may have them in PyTorch's packages, or in the toolkit.
find_nvidia_libraries() {
  local module=$bundle/lib/shardwise/libshardwise_cuda.so packages folder
  [[ -e $module && $(ldd "$module") == *'not found'* ]] || return 0
  packages=$(python3 -c 'import nvidia; print(*nvidia.__path__, sep="\n")' 2>/dev/null) || true
  while read -r folder; do
    for folder in "$folder"/*/lib; do
      if compgen -G "$folder/libcublasLt.so*" >/dev/null || compgen -G "$folder/libnccl.so*" >/dev/null; then
        export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
      fi
    done
  done <<<"$packages"
  [[ $(ldd "$module") == *'not found'* ]] || return 0
  export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/cuda/lib64:/usr/local/cuda/lib
}

# Sets `workload` to the arguments that describe one, in this GPU's precision and with a micro-batch for its memory.
choose_workload() {
  local file=$here/workloads/$1.json rows setting
  local settings=("$precision.enabled=true")
  rows=$(grep -oE '"train_micro_batch_size_per_gpu": [0-9]+' "$file")
  if $tiny; then
    settings+=(train_micro_batch_size_per_gpu=3 data.sequence_length=24 model.vocab_size=192 optimizer.params.lr=1e-2)
    case $1 in
      gpt2*) settings+=(model.n_layer=2 model.n_embd=32 model.n_head=2) ;;
      *) settings+=(model.num_hidden_layers=2 model.hidden_size=32 model.intermediate_size=48 model.num_attention_heads=2
        model.num_key_value_heads=1) ;;
    esac
  else
    # 8 GB are set aside for the optimizer's state, which does not shrink with the micro-batch.
    rows=$((${rows##* } * ((gpu_mib < 80000 ? gpu_mib : 80000) - 8000) / 72000))
    settings+=("train_micro_batch_size_per_gpu=$((rows > 0 ? rows : 1))")
  fi
  workload=("$here/workloads/common.json" "$file")
  for setting in "${settings[@]}"; do workload+=("--set=$setting"); done
}

two_ranks() { mpirun -np 2 --oversubscribe --bind-to none "$@"; }

section_selftest() { shardwise selftest --set device=cuda; }

section_kernels() {
  local only=()
  if $tiny; then only=('embeddings*'); fi
  "$bundle/libexec/kernels_tests" "${only[@]}"
}

section_fixtures() {
  local cases='[gpu]'
  if $tiny; then cases='eight ranks agree with PyTorch on GPUs'; fi
  "$bundle/libexec/e2e_tests" "$cases"
}

# Start-up tries every kernel, so two steps are enough. NVIDIA's own kernels are left out of the search for races.
section_sanitizer() {
  local sanitizer tool head_size filter status=0
  sanitizer=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer) || skip "compute-sanitizer is not installed."
  for tool in memcheck racecheck synccheck; do
    filter=()
    [[ $tool == memcheck ]] || filter=(--kernel-name kns=shardwise)
    for head_size in 64 128; do
      echo "-- $tool, heads of $head_size"
      "$sanitizer" --tool "$tool" "${filter[@]}" --report-api-errors no --error-exitcode 1 "$bundle/bin/shardwise" train \
        "$here"/workloads/{common,tiny}.json --set device=cuda --set "$precision.enabled=true" \
        --set "model.head_dim=$head_size" --set "data.train=$bundle/share/doc/shardwise/LICENSE" \
        --set "output_dir=$work/$tool-$head_size" || status=1
      if $tiny; then break; fi
    done
  done
  return "$status"
}

section_nccl() {
  if ((gpus > 1)); then
    two_ranks shardwise selftest --set device=cuda
    return
  fi
  echo "Both ranks share the one GPU. NCCL takes them to be on two hosts, and sends through a socket."
  # shellcheck disable=SC2016  # each rank's shell expands it
  NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 two_ranks sh -c 'NCCL_HOSTID=host$OMPI_COMM_WORLD_RANK exec "$0" "$@"' \
    shardwise selftest --set device=cuda --set stall_timeout=90
}

# From fresh weights on drawn rows. One rank holds the most, and gets what the t4 hardware file leaves of 16 GB.
section_recipe() {
  local rows=24 length=384 more=() row token ids types losses
  if $tiny; then
    rows=3 length=12
    more=(--set model.hidden_size=32 --set model.intermediate_size=48 --set model.num_hidden_layers=1
      --set model.num_attention_heads=2 --set model.vocab_size=512 --set train_batch_size=3 --set optimizer.params.lr=3e-3)
  fi
  RANDOM=1
  for ((row = 0; row < rows; row++)); do
    ids=101 types=0
    for ((token = 1; token < length; token++)); do ids+=,$((RANDOM % 512)) types+=,$((token > length / 4)); done
    echo "{\"input_ids\": [$ids], \"token_type_ids\": [$types], \"start_positions\": 6, \"end_positions\": 9}"
  done >"$work/squad.jsonl"
  shardwise train "$bundle/share/shardwise/configs/bert_large_squad.json" --set device=cuda --set memory_limit=13.75GiB \
    --set model.from=null --set "data.train=$work/squad.jsonl" --set "output_dir=$work/recipe" --set max_steps=6 \
    --set scheduler=null --set fp16.initial_scale_power=10 --set save_steps=0 --set logging_steps=1 "${more[@]}"
  mapfile -t losses < <(grep -oE '"loss": ?[0-9.]+' "$work/recipe/metrics.jsonl" | grep -oE '[0-9.]+')
  if ((${#losses[@]} != 6)) || printf '%s\n' "${losses[0]}" "${losses[-1]}" | sort --general-numeric-sort --check=quiet; then
    echo "The loss has not fallen: ${losses[*]}"
    return 1
  fi
}

# The optimizer's state of Qwen2.5 1.5B alone takes 25 GB, and PyTorch's a little more.
fits() { $tiny || [[ $1 != qwen2.5_1.5b ]] || ((gpu_mib > 44000)); }

section_limits() {
  local name side=8192 status=0
  if $tiny; then side=64; fi
  for name in gpt2_124m "$(fits qwen2.5_1.5b && echo qwen2.5_1.5b || echo qwen2.5_0.5b)"; do
    echo "-- $name"
    choose_workload "$name"
    "$bundle/libexec/gpu_profile" "$side" "${workload[@]}" || status=1
  done
  return "$status"
}

section_race() {
  local name options=() status=0
  command -v python3 >/dev/null || skip "python3 is not installed."
  if $tiny; then options=(--peer-device cpu --steps 2); fi
  for name in gpt2_124m short_chats qwen2.5_0.5b qwen2.5_1.5b; do
    echo "-- $name"
    fits "$name" || { echo "It does not fit this GPU." && continue; }
    choose_workload "$name"
    python3 -u "$here/race_pytorch.py" "${options[@]}" --rows "$([[ $name == *chats ]] && echo chats || echo full)" \
      "$bundle/bin/shardwise" "${workload[@]}" || status=$(($? != skipped_status || status == 1 ? 1 : skipped_status))
  done
  return "$status"
}

# Runs a section as a process of its own, within its share of the time, and notes how it ended.
run_section() {
  local began=$SECONDS status=0 outcome
  local allowed=$((minutes * 60 * percent[$1] / 100)) left=$((minutes * 60 - SECONDS))
  ((allowed < left)) || allowed=$((left > 1 ? left : 1))
  CHECK_SECTION=$1 timeout --kill-after=5 "$allowed" "$self" >"$work/$1.log" 2>&1 </dev/null &
  echo $! >"$work/$1.pid"
  wait $! || status=$?
  rm "$work/$1.pid"
  case $status in
    0) outcome=passed ;;
    "$skipped_status") outcome=skipped ;;
    124) outcome='FAILED: out of time' ;;
    *) outcome="FAILED with status $status" ;;
  esac
  printf '%-10s %4d s  %s\n' "$1" $((SECONDS - began)) "$outcome" | tee "$work/$1.outcome"
}

describe_host() {
  date --utc
  shardwise --version
  nvidia-smi --query-gpu=name,driver_version,memory.total,power.limit --format=csv 2>&1 || true
  grep -m 1 'model name' /proc/cpuinfo
  echo "$(nproc) hardware threads"
  if $tiny; then echo "This is a rehearsal with tiny shapes. Its times mean nothing."; fi
}

# Also after an interruption, with what there is.
finish() {
  local name
  for name in "$work"/*.pid; do [[ ! -e $name ]] || kill "$(<"$name")" 2>/dev/null || true; done
  wait
  {
    cat "$work/host"
    echo
    for name in "${sections[@]}"; do cat "$work/$name.outcome" 2>/dev/null || printf '%-18s not run\n' "$name"; done
    for name in "${sections[@]}"; do
      [[ ! -e $work/$name.log ]] || { printf '\n== %s\n' "$name" && cat "$work/$name.log"; }
    done
  } >"$report"
  rm -rf "$work"
  echo "The report is in $report."
}

run_all() {
  local name facts
  : >"$report"
  work=$(mktemp -d)
  trap finish EXIT
  find_nvidia_libraries
  describe_host >"$work/host" 2>&1 || true
  if ! facts=$("$bundle/libexec/gpu_profile" 2>&1); then
    echo "No GPU can be used: $facts" | tee --append "$work/host" >&2
    exit 1
  fi
  read -r gpus gpu_mib precision <<<"$facts"
  export work tiny gpus gpu_mib precision SHARDWISE_CACHE=$work/cache
  export TEST_DEVICE=cuda TEST_GPUS=$gpus TEST_BF16=no TEST_FIXTURES=$bundle/tests/fixtures
  export TEST_PROGRAM=$bundle/bin/shardwise TEST_MPIRUN=$bundle/bin/mpirun
  if [[ $precision == bf16 ]]; then TEST_BF16=yes; fi

  for name in "${untimed[@]}"; do
    if [[ " ${sections[*]} " == *" $name "* ]]; then run_section "$name" & fi
  done
  wait
  for name in "${timed[@]}"; do
    if [[ " ${sections[*]} " == *" $name "* ]]; then run_section "$name"; fi
  done
  ! grep -q FAILED "$work"/*.outcome
}

if [[ -v CHECK_SECTION ]]; then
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
      [[ -n $1 && " ${untimed[*]} ${timed[*]} " == *" $1 "* ]] || usage 2 >&2
      sections+=("$1")
      ;;
  esac
  shift
done
[[ $minutes =~ ^[1-9][0-9]*$ ]] || usage 2 >&2
((${#sections[@]} > 0)) || sections=("${untimed[@]}" "${timed[@]}")

if [[ -e $bundle/launch/bundle.sh ]]; then
  unpacked=$(mktemp -d)
  trap 'rm -rf "$unpacked"' EXIT
  "$bundle/launch/bundle.sh" --tests "$unpacked/bundle.tar.gz"
  tar --extract --file "$unpacked/bundle.tar.gz" --directory "$unpacked"
  "$unpacked/shardwise/tests/gpu/check.sh" "${arguments[@]}"
else
  export PATH=$bundle/bin:$PATH OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  run_all
fi
