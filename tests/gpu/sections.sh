# shellcheck shell=bash disable=SC2154  # check.sh sets the variables
# The sections of the GPU check. Each is a function that check.sh runs as a process of its own.

skip() {
  echo "Skipped: $*"
  exit "$skipped_status"
}

# The optimizer's state of Qwen2.5 1.5B alone takes 25 GB, and PyTorch's a little more.
fits() { $tiny || [[ $1 != qwen2.5_1.5b ]] || ((gpu_mib > 44000)); }
largest_qwen() { if fits qwen2.5_1.5b; then echo qwen2.5_1.5b; else echo qwen2.5_0.5b; fi; }

# Sets `workload` to the arguments that describe one, in this GPU's precision and with a micro-batch for its memory.
choose_workload() {
  local file=$here/workloads/$1.json rows setting
  local settings=(device=cuda "$precision.enabled=true")
  rows=$(grep -oE '"train_micro_batch_size_per_gpu": [0-9]+' "$file")
  if $tiny; then
    settings+=(train_micro_batch_size_per_gpu=3 data.sequence_length=24 model.vocab_size=192 optimizer.params.lr=1e-2)
    case $1 in
      gpt2*) settings+=(model.n_layer=2 model.n_embd=32 model.n_head=2) ;;
      *moe) settings+=(model.hidden_size=32 model.num_attention_heads=2 model.head_dim=16 model.num_experts=8
        model.{moe,shared_expert}_intermediate_size=16 model.linear_num_{key,value}_heads=1 model.num_hidden_layers=2
        model.linear_{key,value}_head_dim=16 model.full_attention_interval=2 model.num_experts_per_tok=2) ;;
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

# bench WORKLOAD [ARGUMENT...]
bench() {
  local steps=5
  if $tiny; then steps=1; fi
  echo "-- $1"
  choose_workload "$1"
  shardwise bench "${workload[@]}" --steps "$steps" "${@:2}"
}

# run_tests PROGRAM CASES CASES_OF_A_REHEARSAL. It fails if no case matches, or if one checks nothing.
run_tests() {
  local cases=$2
  if $tiny; then cases=$3; fi
  "$bundle/libexec/$1" --warn NoAssertions --durations yes "$cases" | tee "$work/$CHECK_SECTION.tests"
  grep -qE '^All tests passed \([1-9]' "$work/$CHECK_SECTION.tests"
}

needs_mpirun() { [[ -z $mpirun_obstacle ]] || skip "$mpirun_obstacle"; }
needs_python() { command -v python3 >/dev/null || skip "python3 is not installed."; }

section_selftest() { shardwise selftest --set device=cuda; }

section_limits() {
  local name side=8192 status=0
  if $tiny; then side=64; fi
  for name in gpt2_124m "$(largest_qwen)"; do
    echo "-- $name"
    choose_workload "$name"
    "$bundle/libexec/gpu_profile" "$side" "${workload[@]}" || status=1
  done
  return "$status"
}

raced_workloads=(gpt2_124m qwen2.5_1.5b short_chats qwen2.5_0.5b)

# Our side of the race. It leaves its weights and its figures for the peer.
train_for_race() {
  local steps=10
  if $tiny; then steps=2; fi
  choose_workload "$1"
  python3 -u "$here/race_pytorch.py" "$work/race-$1" shardwise --steps "$steps" \
    --rows "$([[ $1 == *chats ]] && echo chats || echo full)" "$bundle/bin/shardwise" "${workload[@]}"
}

section_speed() {
  local name status=0
  needs_python
  for name in "${raced_workloads[@]}"; do
    echo "-- $name"
    if fits "$name"; then train_for_race "$name" || status=1; else echo "It does not fit this GPU."; fi
  done
  return "$status"
}

section_savings() {
  local status=0
  bench long_rows --set recompute.level=1,4 || status=1
  bench qwen2.5_0.5b --set zero_optimization.stage=2 --set zero_optimization.offload_optimizer.device=none,cpu || status=1
  bench qlora_8b || status=1
  bench qwen3.5_moe || status=1
  return "$status"
}

section_cudnn() {
  local name status=0
  ((capability / 10 == 9 || capability / 10 == 10)) || skip "cuDNN has no deterministic backward pass on sm_$capability."
  has_cudnn || skip "cuDNN does not load, or the bundle was built without it."
  for name in long_rows "$(largest_qwen)" gpt2_124m; do bench "$name" --set attention_kernel=own,cudnn || status=1; done
  (run_tests kernels_tests '[cudnn]' '[cudnn]') || status=1
  [[ -n $mpirun_obstacle ]] || (TEST_GPUS=1 run_tests e2e_tests '[cudnn]' '[cudnn]') || status=1
  return "$status"
}

section_kernels() { run_tests kernels_tests '~[.]' 'embeddings*'; }

# On one GPU each, so that no kernel of NCCL spins beside the other section's.
section_fixtures() {
  needs_mpirun
  TEST_GPUS=1 run_tests e2e_tests '[gpu]~[several ranks]' 'eval writes the spans*'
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

# Start-up tries every kernel, so two steps are enough. NVIDIA's own kernels are left out of the search for races.
section_sanitizer() {
  local sanitizer tool head_size filter status=0
  sanitizer=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer) || skip "compute-sanitizer is not installed."
  for tool in memcheck racecheck synccheck; do
    filter=()
    [[ $tool == memcheck ]] || filter=(--kernel-name kns=shardwise)
    for head_size in 128 64; do
      echo "-- $tool, heads of $head_size"
      "$sanitizer" --tool "$tool" "${filter[@]}" --report-api-errors no --error-exitcode 1 "$bundle/bin/shardwise" train \
        "$here"/workloads/{common,tiny}.json --set device=cuda --set "$precision.enabled=true" \
        --set "model.head_dim=$head_size" --set data.train=random --set "output_dir=$work/$tool-$head_size" || status=1
      if $tiny; then break 2; fi
    done
  done
  return "$status"
}

section_nccl() {
  local two_ranks=(mpirun -np 2 --oversubscribe --bind-to none) counts=1 count status=0
  needs_mpirun
  if ((gpus > 1)); then
    "${two_ranks[@]}" shardwise selftest --set device=cuda || status=1
    for ((count = 2; count <= gpus; count *= 2)); do counts+=,$count; done
    bench gpt2_124m --ranks "$counts" --set zero_optimization.stage=1,3 || status=1
  else
    echo "The ranks share the one GPU. NCCL takes them to be on different hosts, and sends through a socket."
    # shellcheck disable=SC2016  # each rank's shell expands it
    NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 "${two_ranks[@]}" sh -c 'NCCL_HOSTID=host$OMPI_COMM_WORLD_RANK exec "$0" "$@"' \
      shardwise selftest --set device=cuda --set stall_timeout=90 || status=1
  fi
  (run_tests e2e_tests '[several ranks]' 'eight ranks agree with PyTorch on GPUs') || status=1
  return "$status"
}

# The emulator would take hours over its shapes, so a rehearsal measures the CPU.
section_calibrate() {
  shardwise calibrate --output "$logs/hardware.json" --set "device=$($tiny && echo cpu || echo cuda)"
}

# The first launch of each of our kernels, in a model of one block. The GPU's clocks stay as they are.
section_ncu() {
  local ncu status=0
  ncu=$(PATH=$PATH:/usr/local/cuda/bin command -v ncu) || skip "ncu is not installed."
  choose_workload qwen2.5_1.5b
  $tiny || workload+=(--set=model.num_hidden_layers=1 --set=model.vocab_size=8192)
  "$ncu" --clock-control none --kernel-name-base mangled --kernel-id ::regex:shardwise:1 --section SpeedOfLight \
    --section Occupancy --section WarpStateStats --export "$logs/kernels" --page details \
    "$bundle/libexec/gpu_profile" 64 "${workload[@]}" 2>&1 | tee "$work/ncu" || status=1
  ! grep -q ERR_NVGPUCTRPERM "$work/ncu" || skip "the driver does not let this user read the GPU's counters."
  return "$status"
}

# The package brings its own library and MPI, so nothing of the bundle's may come first.
section_bridge() {
  local device=cuda ranks=$((gpus > 1 ? 2 : 1))
  needs_python
  needs_mpirun
  if $tiny; then device=cpu; fi
  export LD_LIBRARY_PATH=$users_library_path PATH=${PATH#"$bundle/bin:"}
  python3 -I -c 'import importlib.util as u, sys
sys.exit(not all(map(u.find_spec, ("shardwise", "torch", "transformers"))))' ||
    skip "this Python lacks shardwise, torch or transformers."
  python3 -I -m shardwise run --ranks "$ranks" "$here/model_types.py" --device "$device" gemma4_text gpt_oss lfm2 mamba2
}

# PyTorch gets the library path that it had, and finds its own libraries.
section_race() {
  local name device=cuda status=0
  needs_python
  if $tiny; then device=cpu; fi
  LD_LIBRARY_PATH=$users_library_path python3 -c 'import importlib.util as u, sys
sys.exit(not all(map(u.find_spec, ("torch", "transformers"))))' || skip "this Python lacks torch or transformers."
  for name in "${raced_workloads[@]}"; do
    fits "$name" || continue
    echo "-- $name"
    [[ -e $work/race-$name/race.json ]] || train_for_race "$name" || { status=1 && continue; }
    LD_LIBRARY_PATH=$users_library_path python3 -u "$here/race_pytorch.py" "$work/race-$name" pytorch --device "$device" ||
      status=1
  done
  return "$status"
}
