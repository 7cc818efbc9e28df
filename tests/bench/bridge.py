#!/usr/bin/env python3
"""Trains transformers' own Llama 135M on two ranks at stage 3: through the bridge, with FSDP2 and with DeepSpeed.

On one host the trainers take turns, as race.py describes. Over the slow link of two_hosts.sh, which needs root, each
runs alone and its second step counts. There shardwise chooses its strategy within FSDP2's memory.

`--only large` takes two QLoRA steps with random weights of gpt-oss-20b's shape, and needs 16 GiB of disk.

The Python package must be installed beside the peers: pip install --no-deps .
"""

import argparse
import json
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from contenders import SHAPES, Contenders
from harness import MIB, RANKS, assignments, launch, output_of, print_table
from race import Racer, race

HERE = Path(__file__).resolve().parent
SHAPE = SHAPES["llama"]
SHARDWISE = Path(sys.executable).with_name("shardwise")
BRIDGED = {"model.backend": "pytorch"}
# What a process holds once it has imported the bridge and the model's code.
IMPORTS = (
    "import resource, shardwise._library as library; library.bridge(); import shardwise._bridge.pretrained;"
    " import transformers.models.llama.modeling_llama; print(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
)


def peer_command(contenders: Contenders, name: str, *more: str) -> list[str | Path]:
    store = contenders.new_folder() / "store"
    return [sys.executable, HERE / "peer.py", name, "fp32", "llama", store, "--transformers", *more]


def on_one_host(contenders: Contenders, steps: int, imports: int) -> None:
    tokens = RANKS * SHAPE.accumulation * SHAPE.length
    arguments: list[str | Path] = [contenders.config_file(SHAPE), *assignments(BRIDGED)]
    plan = json.loads(output_of([SHARDWISE, "plan", *arguments, "--ranks", str(RANKS), "--json"]))
    environment = contenders.python_environment()
    rows = []
    with Racer([[*launch(RANKS, SHARDWISE), "train", *arguments]], tokens, {"SHARDWISE_MPI": "system"}) as ours:
        for name in ("FSDP2", "DeepSpeed, stage 3"):
            with Racer([[*launch(RANKS, "env"), *peer_command(contenders, name)]], tokens, environment) as peer:
                own, its = race({ours: steps, peer: steps})
                rss, its_rss = ours.peak_rss_bytes(), peer.peak_rss_bytes()
            speeds = [f"{its:.0f}", f"{own:.0f}", f"{own / its:.2f}x"]
            rows.append([name, *speeds, f"{its_rss / MIB:.0f}", f"{rss / MIB:.0f}", f"{rss / its_rss:.2f}x"])
    print_table(["peer", "its tokens/s", "shardwise's", "speed", "its peak RSS, MiB", "shardwise's", "memory"], rows)
    planned = plan["device_bytes"] + plan["host_bytes"]
    sizes = [f"{size / MIB:.0f}" for size in (planned, rss - imports, imports)]
    header = ["plan, MiB", "peak RSS less the imports", "imports", "plan against RSS"]
    print_table(header, [[*sizes, f"{planned / (rss - imports) - 1:+.0%}"]])


def over_slow_link(contenders: Contenders, imports: int) -> None:
    shape = replace(SHAPE, accumulation=4)
    link: list[str | Path] = [HERE / "two_hosts.sh", "400mbit", "env"]
    environment = contenders.python_environment() | {"GLOO_SOCKET_IFNAME": "wire"}
    peer = peer_command(contenders, "FSDP2", "--accumulation", str(shape.accumulation), "--steps", "2")
    output = output_of([*link, *(f"{key}={value}" for key, value in environment.items()), *peer])
    seconds, its_rss = map(float, re.findall(r"step 2 (\S+) s, (\d+) bytes", output)[0])
    its = RANKS * shape.accumulation * shape.length / seconds

    config = contenders.config_file(shape)
    settings = {"strategy": "auto", "accumulation_wave": "all", "memory_limit": int(0.93 * (its_rss - imports))}
    # On a CPU the host's arena lies in the same RAM, beyond that limit.
    settings |= {f"zero_optimization.offload_{part}.device": "none" for part in ("optimizer", "param")}
    settings["offload_activations"] = False
    arguments = assignments(BRIDGED | settings | {"max_steps": 2, "threads": 1, "save_dtype": "bf16"})
    output_of([*link, "SHARDWISE_MPI=system", SHARDWISE, "train", config, *arguments])
    own = json.loads((config.parent / "run/metrics.jsonl").read_text().splitlines()[-1])["tokens_per_s"]
    rss = json.loads((config.parent / "run/summary.json").read_text())["measured"]["peak_rss_bytes"]
    header = ["400 Mbit/s, accumulation 4", "its tokens/s", "shardwise's", "speed", "its peak RSS, MiB", "shardwise's"]
    speeds = [f"{its:.0f}", f"{own:.0f}", f"{own / its:.2f}x"]
    print_table(
        [*header, "memory"], [["FSDP2", *speeds, f"{its_rss / MIB:.0f}", f"{rss / MIB:.0f}", f"{rss / its_rss:.2f}x"]]
    )


def large(folder: Path) -> None:
    """transformers' defaults for gpt_oss are those of the 120B model."""
    shape = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
    config = {
        "model": shape,
        "data": {"train": "random", "sequence_length": 64},
        "lora": {"r": 8, "target_modules": ["q_proj", "v_proj"], "target_parameters": ["gate_up_proj", "down_proj"]},
        "quantization": "nf4",
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": str(folder)}},
        "recompute": {"level": 4},
        "train_batch_size": 1,
        "max_steps": 2,
        "save_steps": 0,
        "output_dir": str(folder / "run"),
    }
    (folder / "large.json").write_text(json.dumps(config))
    output_of([SHARDWISE, "train", folder / "large.json"])
    summary = json.loads((folder / "run/summary.json").read_text())
    sizes = [summary["plan"]["disk_bytes"], summary["measured"]["peak_rss_bytes"]]
    row = [
        f"{summary['plan']['parameters']:,}",
        f"{summary['final']['loss']:.2f}",
        *(f"{size / MIB:.0f}" for size in sizes),
    ]
    print_table(["parameters of gpt-oss-20b's shape", "loss of step 2", "disk, MiB", "peak RSS, MiB"], [row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["host", "link", "large"], help="`large` runs only when it is named")
    parser.add_argument("--steps", type=int, default=2, help="in each race on one host")
    arguments = parser.parse_args()
    imports = int(output_of([sys.executable, "-c", IMPORTS]))
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only == "large":
            large(Path(folder))
        if arguments.only in (None, "host"):
            on_one_host(Contenders(Path(folder)), arguments.steps, imports)
        if arguments.only in (None, "link"):
            over_slow_link(Contenders(Path(folder)), imports)


if __name__ == "__main__":
    main()
