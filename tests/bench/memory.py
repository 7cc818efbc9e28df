#!/usr/bin/env python3
"""What each way of saving memory saves and costs, on GPT-2 124M; or, with --large, GPT-2 774M in 1 GiB."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness import MIB, Measurement, describe_machine, measure, print_table

OPTIMIZER = {"zero_optimization.offload_optimizer.device": "cpu"}
PARAMETERS = {"zero_optimization.offload_param.device": "cpu"}
EVERYTHING = {"recompute.level": 4, **OPTIMIZER, **PARAMETERS, "offload_activations": True}

RECOMPUTE: dict[str, dict[str, Any]] = {
    **{f"recompute level {level}": {"recompute.level": level} for level in range(5)},
    "level 4, 25% of blocks exempt": {"recompute.level": 4, "recompute.no_recompute_layers": [9, 10, 11]},
    "level 4, 50% of blocks exempt": {"recompute.level": 4, "recompute.no_recompute_layers": [6, 7, 8, 9, 10, 11]},
}
VARIANTS: dict[str, dict[str, Any]] = {
    **RECOMPUTE,
    "level 1, one wave a step": {"accumulation_wave": "all"},
    "level 1, optimizer offloaded": OPTIMIZER,
    "level 4, everything offloaded": EVERYTHING,
    "evaluation": {},
}
LARGE = {"GPT-2 774M": {"model": {"n_embd": 1280, "n_layer": 36, "n_head": 20}, "memory_limit": "1GiB", **EVERYTHING}}


def run(name: str, settings: dict[str, Any], steps: int) -> Measurement:
    result = measure("eval" if name == "evaluation" else "train", {"bf16.enabled": True, **settings}, steps)
    print(f"{name}: {max(result.step_speeds):.0f} tokens/s", file=sys.stderr)
    return result


def one_at_a_time(variants: dict[str, dict[str, Any]], steps: int, rounds: int) -> None:
    runs: dict[str, list[Measurement]] = {name: [] for name in variants}
    for name in list(variants) * rounds:
        runs[name].append(run(name, variants[name], steps))
    rows = []
    for name, group in runs.items():
        plan = group[0].plan
        sizes = [plan["device"]["activations"], plan["device_bytes"], plan["host_bytes"], group[0].peak_rss_bytes]
        # Other work on the machine only ever slows a step, so the fastest is the steadiest figure.
        speed = max(max(one.step_speeds) for one in group)
        rows.append([name, *(f"{size / MIB:.0f}" for size in sizes), f"{speed:.0f}"])
    print_table(["MiB per rank", "activations", "device arena", "host arena", "peak RSS", "tokens/s"], rows)


def side_by_side(steps: int) -> None:
    """Each variant shares the cores with level 0 at the same time, so a slow spell of the machine hits both."""
    rows = []
    for name, settings in RECOMPUTE.items():
        with ThreadPoolExecutor() as pool:
            pair = [pool.submit(run, name, one, steps + 1) for one in ({"recompute.level": 0}, settings)]
        # The last step is left out: by then one of the two may have the cores to itself.
        baseline, variant = (sum(1 / speed for speed in job.result().step_speeds[:-1]) for job in pair)
        rows.append([name, f"{variant / baseline:.3f}x"])
        print(*rows[-1], file=sys.stderr)
    print_table(["side by side", "time against level 0"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each run")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each variant, taking turns")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--paired", action="store_true", help="the cost of recompute, for a machine of unsteady speed")
    mode.add_argument("--large", action="store_true", help="needs about 16 GiB of free memory")
    arguments = parser.parse_args()

    print(f"{describe_machine()}; bf16 at stage 3")
    if arguments.paired:
        side_by_side(arguments.steps)
    elif arguments.large:
        one_at_a_time(LARGE, arguments.steps, rounds=1)
    else:
        one_at_a_time(VARIANTS, arguments.steps, arguments.rounds)


if __name__ == "__main__":
    main()
