#!/usr/bin/env python3
"""What each way of saving memory saves and costs, on GPT-2 124M; or, with --large, GPT-2 774M in 1 GiB."""

import argparse
import sys
from typing import Any

from harness import MIB, Measurement, describe_machine, measure, print_table

OPTIMIZER = {"zero_optimization.offload_optimizer.device": "cpu"}
PARAMETERS = {"zero_optimization.offload_param.device": "cpu"}
EVERYTHING = {"recompute.level": 4, **OPTIMIZER, **PARAMETERS, "offload_activations": True}

# Speeds are given against the first.
VARIANTS: dict[str, dict[str, Any]] = {
    **{f"recompute level {level}": {"recompute.level": level} for level in range(5)},
    "level 4, 25% of blocks exempt": {"recompute.level": 4, "recompute.no_recompute_layers": [9, 10, 11]},
    "level 4, 50% of blocks exempt": {"recompute.level": 4, "recompute.no_recompute_layers": [6, 7, 8, 9, 10, 11]},
    "level 1, one wave a step": {"accumulation_wave": "all"},
    "level 1, optimizer offloaded": OPTIMIZER,
    "level 4, everything offloaded": EVERYTHING,
    "evaluation": {},
}
LARGE = {"GPT-2 774M": {"model": {"n_embd": 1280, "n_layer": 36, "n_head": 20}, "memory_limit": "1GiB", **EVERYTHING}}


def row(name: str, runs: list[Measurement], baseline: list[Measurement]) -> list[str]:
    plan = runs[0].plan
    sizes = [plan["device"]["activations"], plan["device_bytes"], plan["host_bytes"], runs[0].peak_rss_bytes]
    # Other work on the machine only ever slows a step, so the fastest is the steadiest figure.
    speed, baseline_speed = (max(run.best_tokens_per_s for run in group) for group in (runs, baseline))
    return [name, *(f"{size / MIB:.0f}" for size in sizes), f"{speed:.0f}", f"{baseline_speed / speed:.3f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each run")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each variant, taking turns")
    parser.add_argument("--large", action="store_true", help="needs about 18 GiB of free memory")
    arguments = parser.parse_args()

    variants = LARGE if arguments.large else VARIANTS
    runs: dict[str, list[Measurement]] = {name: [] for name in variants}
    for name in list(variants) * (1 if arguments.large else arguments.rounds):
        command = "eval" if name == "evaluation" else "train"
        runs[name].append(measure(command, {"bf16.enabled": True, **variants[name]}, arguments.steps))
        print(f"{name}: {runs[name][-1].best_tokens_per_s:.0f} tokens/s", file=sys.stderr)
    print(f"{describe_machine()}; sizes in MiB per rank")
    header = ["bf16, stage 3", "activations", "device arena", "host arena", "peak RSS", "tokens/s", "time per token"]
    print_table(header, [row(name, runs[name], next(iter(runs.values()))) for name in runs])


if __name__ == "__main__":
    main()
