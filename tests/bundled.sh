#!/usr/bin/env bash
# Usage: tests/bundled.sh BUILD
# Bundles a build, and trains the quickstart from it in a root that has only glibc, libstdc++, sh and readlink.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=launch/packages.sh
source "$root/launch/packages.sh"
trap 'echo "error: line $LINENO of $0 failed." >&2' ERR
if ! unshare --map-root-user --mount true; then
  echo "This host allows no mount namespace, so there can be no bare root."
  exit 77
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$root/launch/bundle.sh" --build "$1" "$scratch/bundle.tar.gz"
(($(stat --format=%s "$scratch/bundle.tar.gz") < 40 << 20))

bare=$scratch/root
mkdir -p "$bare"/{bin,dev,etc,proc,sys,tmp,'any folder'}
tar --extract --file "$scratch/bundle.tar.gz" --directory "$bare/any folder"
cp /bin/sh "$(command -v readlink)" "$bare/bin"
ldd "$1/shardwise" | grep -oE '/\S*/(ld-linux|lib(c|m|stdc\+\+|gcc_s)\.so)\S*' | xargs cp --parents --target-directory "$bare"
echo 'root:x:0:0::/tmp:/bin/sh' >"$bare/etc/passwd"
cat "$root"/docs/*.md >"$bare/manual.txt"

# shellcheck disable=SC2016  # the inner shell expands these
unshare --map-root-user --mount bash -ec '
  for folder in dev proc sys; do mount --rbind "/$folder" "$0/$folder"; done
  exec env --ignore-environment HOME=/tmp "PATH=/any folder/shardwise/bin:/bin" "$(PATH=$PATH:/usr/sbin command -v chroot)" "$0" "$@"
' "$bare" mpirun --allow-run-as-root --oversubscribe -np 2 --bind-to none shardwise train \
  '/any folder/shardwise/share/shardwise/configs/quickstart.json' \
  --set data.train=/manual.txt --set max_steps=40 --set logging_steps=20 --set output_dir=/run

python3 - "$bare/run" <<'END'
import json, sys
losses = [json.loads(line)["loss"] for line in open(sys.argv[1] + "/metrics.jsonl")]
assert losses[-1] < 0.75 * losses[0], "it has not learnt"
assert json.load(open(sys.argv[1] + "/summary.json"))["measured"]["bytes_sent_per_step"] > 0, "the ranks trained alone"
END
