#!/usr/bin/env bash
# Usage: tests/installed.sh BUILD
# Installs a build into a scratch folder, and tries the examples against that copy alone.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=launch/packages.sh
source "$root/launch/packages.sh"
build=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'echo "error: line $LINENO of $0 failed." >&2' ERR
cd "$scratch"
prefix="$scratch/a prefix"
cmake --install "$build" --prefix "$prefix" >/dev/null
examples=$prefix/share/shardwise/examples
export PATH="$prefix/bin:$PATH" CUDA_VISIBLE_DEVICES=

echo "== --version"
shardwise --version | tee version
grep -q 'oneDNN [0-9]' version
grep -q '^mpi .*[0-9]' version
if [[ -e $build/libshardwise_cuda.so ]]; then grep -q 'NCCL [0-9]' version; fi

echo "== bench, in an empty folder"
mkdir empty
(cd empty && shardwise bench gpt_1.3b scaled_down --set model.n_layer=2 --ranks 1,2,4,8 --steps 2 --hardware cpu) | tee table
[[ $(grep -cE '^ +[1248] +[0-9]+ x 64 .*%' table) == 4 ]]
rmdir empty

echo "== the public layers need only the public headers"
sed -E 's,"models/layers.h","shardwise/layers.h",' "$root/models/layers.cpp" >layers.cpp
"${CXX:-c++}" -std=c++20 -fsyntax-only -I "$prefix/include" layers.cpp

echo "== own_model"
"$examples/own_model/run.sh" "$prefix" | tee log
# Two micro-batches of two images of 3 MiB, with their labels.
[[ $(grep -c '^  batch [0-9]*: 12.0 MiB$' log) == 3 ]]
own() { own_model-build/own_model "$2" "$examples/own_model/config.json" --ranks "$1" "${@:3}"; }
own 2 bench --steps 2 --hardware cpu | grep -E '^ +2 .*%'
own 1 eval --set model.from=runs/own_model/final --set output_dir=loaded >/dev/null
python3 - <<'END'
import json
lines = [json.loads(line) for line in open("runs/own_model/metrics.jsonl")]
assert lines[-1]["eval_loss"] < lines[0]["loss"] / 2, "it has not learnt"
assert abs(json.load(open("loaded/eval.json"))["eval_loss"] - lines[-1]["eval_loss"]) < 1e-6, "it loads otherwise"
END
if [[ -e $build/libshardwise_cuda.so ]]; then own_model-build/own_model --version | grep 'NCCL [0-9]'; fi

echo "== own_model has the same bits under any strategy, and across a resume"
same=(--set reproducible=true --set bf16.enabled=true --set max_steps=3)
own 1 train "${same[@]}" --set zero_optimization=null --set output_dir=one >/dev/null
own 2 train "${same[@]}" --set max_steps=1 --set recompute.level=4 --set output_dir=two >/dev/null
own 4 train "${same[@]}" --set zero_optimization=null --set strategy=auto --set output_dir=two | grep resuming
cmp one/final/model.safetensors two/final/model.safetensors

echo "== a layer, a loss, an optimizer and a unit of one's own"
"$examples/extending/run.sh" "$prefix" >log
[[ $(grep -c '^strategy  *stage 3, .* optimizer and parameters on the host' log) == 4 ]]
python3 - <<'END'
import json
for example in ("own_layer", "own_loss", "own_optimizer", "own_unit"):
    lines = [json.loads(line) for line in open(f"runs/{example}/metrics.jsonl")]
    assert lines[-1]["eval_loss"] < lines[0]["loss"] / 2, f"{example} has not learnt"
    if example == "own_loss":
        assert lines[-1]["eval_absolute_error"] < lines[0]["absolute_error"] / 2, "the metric is not logged"
END
extended() { "extending-build/$1" train "$examples/extending/config.json" --ranks "$2" "${same[@]}" "${@:3}"; }
extended own_optimizer 1 --set zero_optimization=null --set output_dir=lion_one >/dev/null
extended own_optimizer 2 --set max_steps=1 --set output_dir=lion_two >/dev/null
extended own_optimizer 4 --set output_dir=lion_two | grep resuming
cmp lion_one/final/model.safetensors lion_two/final/model.safetensors
extended own_unit 2 --set 'freeze=["stem.*", "blocks.*", "residual.bias"]' --set output_dir=frozen >/dev/null
(extended own_optimizer 1 --set weight_decay=0.1 --set output_dir=refused 2>&1 || true) | grep 'its own optimizer, Lion'

echo "== slurm.sh, with stand-ins for Slurm's commands"
mkdir slurm
cat >slurm/srun <<'END'
#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift; done
"$@" >>job.log &
until grep -q '^step ' job.log || ! kill -0 $!; do sleep 0.1; done
kill -USR1 $! "$PPID"
wait $!
END
# shellcheck disable=SC2016
echo 'echo "$STATE"' >slurm/squeue
echo 'echo "$@" >>requests' >slurm/scontrol
chmod +x slurm/*
job() {
  : >job.log
  PATH="$scratch/slurm:$PATH" STATE=$1 SLURM_JOB_ID=7 "$examples/slurm.sh" "$prefix/share/shardwise/configs/quickstart.json" \
    --set "data.train=$root/LICENSE" --set max_steps=100000 --set logging_steps=1 --set output_dir=job
}
job RUNNING
status=0
job CANCELLED || status=$?
grep resuming job.log
[[ $status == 75 && $(<requests) == "requeue 7" ]]
