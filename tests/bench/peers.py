#!/usr/bin/env python3
"""GPT-2 124M on two ranks: shardwise beside PyTorch's FSDP2 and DDP, taking turns in one run. Needs torch."""

import argparse
import json
import statistics
import sys
from pathlib import Path

from harness import MIB, RANKS, Measurement, describe_machine, has_bf16, measure, output_of, print_table

CONTENDERS = ("shardwise, stage 3", "shardwise, stage 0", "FSDP2", "DDP")


def run(contender: str, precision: str, steps: int) -> Measurement:
    if contender.startswith("shardwise"):
        settings = {"zero_optimization.stage": int(contender[-1]), "bf16.enabled": precision == "bf16"}
        return measure("train", settings, steps)
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1"]
    output = output_of([*torchrun, Path(__file__).with_name("peer.py"), contender, precision, str(steps)])
    return Measurement(**json.loads(output.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each run")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each contender")
    arguments = parser.parse_args()

    rows = []
    for precision in ("fp32", "bf16") if has_bf16() else ("fp32",):
        runs: dict[str, list[Measurement]] = {name: [] for name in CONTENDERS}
        for name in CONTENDERS * arguments.rounds:
            runs[name].append(run(name, precision, arguments.steps))
            print(f"{precision} {name}: {runs[name][-1].tokens_per_s:.0f} tokens/s", file=sys.stderr)
        speed = {name: statistics.median(one.tokens_per_s for one in runs[name]) for name in runs}
        memory = {name: max(one.peak_rss_bytes for one in runs[name]) for name in runs}
        for name in CONTENDERS:
            speeds = [f"{speed[name]:.0f}", f"{speed[name] / speed['FSDP2']:.2f}x"]
            rows.append(
                [precision, name, *speeds, f"{memory[name] / MIB:.0f}", f"{memory[name] / memory['FSDP2']:.2f}x"]
            )
    print(describe_machine())
    print_table(["precision", "trainer", "tokens/s", "against FSDP2", "peak RSS, MiB", "against FSDP2"], rows)


if __name__ == "__main__":
    main()
