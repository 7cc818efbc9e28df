#!/usr/bin/env bash
# Usage: tests/bench/two_hosts.sh [RATE [COMMAND...]]    As root, with iproute2. The link's rate is 400mbit unless given.
# Trains on two hosts of four ranks, made of network namespaces and joined by a slow link. It compares flat collectives,
# two levels, waves and groups, and holds the plan's bytes to the link's own counter.
# With a COMMAND, it runs that instead, as one rank on each host.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
rate=${1:-400mbit}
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
    mpirun --host "${hosts[0]}:$1,${hosts[1]}:$1" -x "SHARDWISE_HOST_ID=${SHARDWISE_HOST_ID:-}" \
    --bind-to none --mca plm_rsh_agent "$scratch/enter" \
    --mca pml ob1 --mca btl self,vader,tcp --mca btl_tcp_if_include wire --mca oob_tcp_if_include wire "${@:2}"
}
if (($# > 1)); then
  on_both 1 "${@:2}"
  exit
fi

sent_on_link() { ip netns exec "${hosts[0]}" cat /sys/class/net/wire/statistics/tx_bytes; }

# Trains for one step and for three. The difference on the link is that of two steps, without start-up and saving.
measure() {
  local name=$1 before
  for steps in 1 3; do
    before=$(sent_on_link)
    on_both 4 "$root/build/shardwise" train "$root"/configs/benchmarks/{collectives,scaled_down}.json \
      --set device=cpu --set threads=1 --set "data.train=$scratch/text.txt" \
      --set "data.cache_dir=$scratch" --set gradient_accumulation_steps=2 --set save_steps=0 --set "max_steps=$steps" \
      --set "output_dir=$scratch/$name/$steps" "${@:2}" >"$scratch/log" 2>&1 || { cat "$scratch/log"; exit 1; }
    echo $(($(sent_on_link) - before)) >"$scratch/$name/$steps/link"
  done
}

head -c 1000000 /dev/zero | tr '\0' a >"$scratch/text.txt"
SHARDWISE_HOST_ID=one measure flat  # ranks that take themselves to be on one host exchange in one level
measure "two levels"
measure "one wave" --set accumulation_wave=all
measure "groups of 4" --set zero_optimization.shard_ranks=4
python3 - "$scratch" <<'END'
import json, pathlib, sys
print("| collectives | planned to leave a host, MiB a step | on the link | tokens/s | ratio |\n|---|---|---|---|---|")
speeds = []
for name in ("flat", "two levels", "one wave", "groups of 4"):
    short, long = (pathlib.Path(sys.argv[1], name, steps) for steps in "13")
    summary = json.loads((long / "summary.json").read_text())
    planned = summary["plan"]["bytes_leaving_host_per_step"] / 2**20
    counted = (int((long / "link").read_text()) - int((short / "link").read_text())) / 2 / 2**20
    speeds.append(summary["measured"]["tokens_per_s"])
    shown = f"{planned:.1f}" if planned else ""
    print(f"| {name} | {shown} | {counted:.1f} | {speeds[-1]:.0f} | {speeds[-1] / speeds[0]:.1f}x |")
    if planned and not 1 <= counted / planned < 1.08:
        sys.exit("FAILED: the link carried more than the planned bytes and their headers, or fewer")
END
