#!/usr/bin/env bash
# Usage: tests/python/bare_root.sh WHEEL [MODEL_FOLDER]
# Installs the wheel in a root that has only Python, its libraries, libstdc++ and sh. There it fine-tunes a model on
# conversations from a Parquet file, on two ranks. Without a folder the model is tiny and fresh.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
trap 'echo "error: line $LINENO of $0 failed." >&2' ERR
if ! unshare --map-root-user --mount true; then
  echo "Skipped: this host allows no mount namespace, so there can be no bare root."
  exit 0
fi
bare=$(mktemp -d)
trap 'rm -rf "$bare"' EXIT

mkdir -p "$bare"/{bin,dev,etc,proc,sys,tmp,wheels}
python3 -m pip download --quiet --disable-pip-version-check --dest "$bare/wheels" pip "$1"
python=$(python3 -c 'import os, sys; print(os.path.realpath(sys.executable))')
standard=$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
tar --create --dereference --exclude={site-packages,test,__pycache__,'config-*'} "$python" "$standard" 2>/dev/null |
  tar --extract --directory "$bare"
{
  ldd "$python" "$standard"/lib-dynload/*.so | grep -oE '\s/\S+'
  for name in libstdc++.so.6 libgcc_s.so.1 lib{dl.so.2,pthread.so.0,rt.so.1,util.so.1}; do
    PATH=$PATH:/sbin ldconfig -p | awk -v name="$name" '$1 == name && /x86-64/ { print $NF }'
  done
} | sort -u | xargs cp --update --parents --target-directory "$bare"
cp /bin/sh "$bare/bin"
echo 'root:x:0:0::/tmp:/bin/sh' >"$bare/etc/passwd"

cp -rL "${2:-$root/tests/fixtures/text/qwen}" "$bare/model"
cat >"$bare/train.py" <<'END'
import json, os, subprocess, pyarrow, pyarrow.parquet, shardwise

def turn(role, content): return {"role": role, "content": content}
rows = [{"messages": [turn("user", f"Where is box {n}?"), turn("assistant", "In the north shed.")]} for n in range(48)]
pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "/chats.parquet")
config = {"model": {"from": "/model"}, "data": {"train": "/chats.parquet"}, "train_batch_size": 4, "max_steps": 12}
if not os.path.exists("/model/model.safetensors"):
    config["model"] = {"vocab_size": 448, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config["data"] |= {"tokenizer": "/model", "chat_template": "chatml"}
    config["optimizer"] = {"params": {"lr": 2e-2}}
json.dump(config | {"zero_optimization": {"stage": 3}, "output_dir": "/run"}, open("/run.json", "w"))
subprocess.run(["/env/bin/shardwise", "train", "/run.json", "--ranks", "2"], check=True)
first = json.loads(open("/run/metrics.jsonl").readline())["loss"]
after = shardwise.evaluate({"model": {"from": "/run/final"}}, eval_dataset=rows[:4], ranks=2)["eval_loss"]
assert after < first / 2, "it has not learnt"
assert json.load(open("/run/summary.json"))["measured"]["bytes_sent_per_step"] > 0, "the ranks trained alone"
END

# shellcheck disable=SC2016  # the inner shells expand these
unshare --map-root-user --mount bash -ec '
  for folder in dev proc sys; do mount --rbind "/$folder" "$0/$folder"; done
  exec env --ignore-environment HOME=/tmp PATH=/bin "$(PATH=$PATH:/usr/sbin command -v chroot)" "$0" "$@"
' "$bare" sh -ec '
  "$0" -m venv --without-pip /env
  /env/bin/python "$(echo /wheels/pip-*.whl)/pip" install --quiet --no-index --find-links /wheels shardwise
  /env/bin/python /train.py
' "$python"
