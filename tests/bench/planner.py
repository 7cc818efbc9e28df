#!/usr/bin/env python3
"""Holds the simulator and the planner to measurements on this machine's processor.

It compares predicted and measured steps for many strategies, and under three memory limits the planner's choice with
a measured grid. Against drift, each of several rounds calibrates and then runs them all in a shuffled order.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

from harness import MIB, RANKS, Config, describe_machine, launch, output_of, print_table, train

BASE = {
    "model": {"vocab_size": 6000, "n_positions": 256, "n_embd": 384, "n_layer": 6, "n_head": 6},
    "train_batch_size": 8,
    "device": "cpu",
}
TOKENS = 8 * 256


def strategy(stage: int, micro: int, level: int, wave: int = 1, offload: str = "", **more: object) -> dict[str, Any]:
    return {
        "zero_optimization.stage": stage,
        "train_micro_batch_size_per_gpu": micro,
        "recompute.level": level,
        "accumulation_wave": wave,
        "zero_optimization.offload_optimizer.device": "cpu" if "o" in offload else "none",
        "zero_optimization.offload_param.device": "cpu" if "p" in offload else "none",
        "offload_activations": "a" in offload,
        **more,
    }


BF16: dict[str, Any] = {"bf16.enabled": True}
GRID = [
    *(strategy(0, 4, 0), strategy(1, 4, 1), strategy(1, 2, 0), strategy(1, 1, 0), strategy(2, 4, 4), strategy(2, 2, 3)),
    *(strategy(2, 1, 1), strategy(3, 1, 1), strategy(3, 1, 3, 4), strategy(3, 2, 1, 1, "o"), strategy(1, 1, 0, 1, "o")),
    *(strategy(3, 1, 0, 1, "op"), strategy(3, 1, 4, 2, "opa")),
]
OTHERS = [
    strategy(3, 1, 1, tensor_fusion=False),
    strategy(3, 2, 1, reproducible=True),
    strategy(1, 4, 0) | BF16,
    strategy(3, 1, 4, 4, "o") | BF16,
]


def describe(config: Config) -> str:
    zero, recompute = config["zero_optimization"], config["recompute"]
    levels = "".join(map(str, recompute["layers"])) if "layers" in recompute else recompute["level"]
    options = {
        "optimizer offloaded": zero["offload_optimizer"]["device"] == "cpu",
        "parameters too": zero["offload_param"]["device"] == "cpu",
        "inputs offloaded": config["offload_activations"],
        "no fusion": not config["tensor_fusion"],
        "reproducible": config["reproducible"],
        "bf16": config["bf16"]["enabled"],
    }
    sizes = f"micro-batch {config['train_micro_batch_size_per_gpu']}, wave {config['accumulation_wave']}"
    return ", ".join([f"stage {zero['stage']}, {sizes}, level {levels}", *(name for name, on in options.items() if on)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, shuffler = parser.parse_args().rounds, random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        base, hardware = Path(name) / "base.json", Path(name) / "hardware.json"
        base.write_text(json.dumps(BASE))
        limits = [400 * MIB, 240 * MIB, 130 * MIB]
        cases = [*GRID, *OTHERS, *({"strategy": "auto", "memory_limit": limit} for limit in limits)]
        cases = [case | {"hardware": str(hardware)} for case in cases]
        speeds: list[list[float]] = [[] for _ in cases]
        predictions: list[list[float]] = [[] for _ in cases]
        plans: list[Config] = [{} for _ in cases]
        for _ in range(rounds):
            output_of([*launch(RANKS), "calibrate", "--set=device=cpu", "--output", hardware])
            for index in shuffler.sample(range(len(cases)), len(cases)):
                run = train([base], cases[index], RANKS, steps=3)
                speeds[index] += run.step_speeds
                predictions[index].append(run.plan["predicted_step_s"])
                plans[index] = run.plan
    seconds = [TOKENS / statistics.median(its_speeds) for its_speeds in speeds]

    print(describe_machine())
    rows = []
    for planned, measured, its_predictions in zip(plans[: -len(limits)], seconds, predictions, strict=False):
        predicted = statistics.median(its_predictions)
        times = [f"{predicted:.3f}", f"{measured:.3f}", f"{predicted / measured - 1:+.0%}"]
        rows.append([describe(planned["config"]), str(planned["device_bytes"] // MIB), *times])
    print_table(["strategy", "arena, MiB", "predicted, s", "measured, s", "error"], rows)
    rows = []
    for limit, planned, measured in zip(limits, plans[-len(limits) :], seconds[-len(limits) :], strict=True):
        fitting = [seconds[index] for index in range(len(GRID)) if plans[index]["device_bytes"] <= limit]
        times = [f"{measured:.3f}", f"{min(fitting):.3f} of {len(fitting)}", f"{measured / min(fitting):.3f}x"]
        rows.append([str(limit // MIB), describe(planned["config"]), *times])
    print()
    print_table(["limit, MiB", "the planner's choice", "measured, s", "the grid's best, s", "ratio"], rows)


if __name__ == "__main__":
    main()
