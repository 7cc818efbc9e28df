#!/usr/bin/env bash
# Usage: tests/bench/two_hosts.sh [RATE]        As root, with iproute2. The link's rate is 200mbit unless given.
# Trains on two hosts made of network namespaces, joined by a slow link, in eight waves a step and in one.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
rate=${1:-200mbit}
hosts=("shardwise-$$-a" "shardwise-$$-b")
scratch=$(mktemp -d)
trap 'for host in "${hosts[@]}"; do ip netns delete "$host" || true; done; rm -rf "$scratch"' EXIT
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

for host in "${hosts[@]}"; do ip netns add "$host"; done
ip link add wire netns "${hosts[0]}" type veth peer name wire netns "${hosts[1]}"
for index in 0 1; do
  ip -n "${hosts[index]}" address add "10.77.0.$((index + 1))/24" dev wire
  for link in lo wire; do ip -n "${hosts[index]}" link set "$link" up; done
  tc -n "${hosts[index]}" qdisc add dev wire root tbf rate "$rate" burst 128kb latency 100ms
done

# Stands in for ssh: it runs a command on a host, which has that name for itself too.
cat >"$scratch/enter" <<'END'
#!/bin/sh
host=$1
shift
exec ip netns exec "$host" unshare --uts sh -c 'hostname "$0" && eval "$1"' "$host" "$*"
END
chmod +x "$scratch/enter"
# shellcheck disable=SC2016  # the inner shell expands them
on_both() {
  ip netns exec "${hosts[0]}" unshare --uts sh -c 'hostname "$0" && exec "$@"' "${hosts[0]}" \
    mpirun --host "${hosts[0]},${hosts[1]}" --bind-to none --mca plm_rsh_agent "$scratch/enter" \
    --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include wire --mca oob_tcp_if_include wire \
    "$root/build/shardwise" "$@" --set device=cpu --set threads=1
}

head -c 1000000 /dev/zero | tr '\0' a >"$scratch/text.txt"
printf '| waves a step | sent in a step, MiB | tokens/s |\n|---|---|---|\n'
for wave in 1 8; do
  on_both train "$root"/configs/benchmarks/{collectives,scaled_down}.json --set "data.train=$scratch/text.txt" \
    --set "data.cache_dir=$scratch" --set max_steps=3 --set "accumulation_wave=$wave" \
    --set "output_dir=$scratch/$wave" >"$scratch/log" 2>&1 || { cat "$scratch/log"; exit 1; }
done
python3 - "$scratch" <<'END'
import json, sys
runs = [json.load(open(f"{sys.argv[1]}/{wave}/summary.json"))["measured"] for wave in (1, 8)]
for waves, run in zip((8, 1), runs):
    print(f"| {waves} | {run['bytes_sent_per_step'] / 2**20:.0f} | {run['tokens_per_s']:.0f} |")
print(f"One wave is {runs[1]['tokens_per_s'] / runs[0]['tokens_per_s']:.1f} times as fast.")
END
