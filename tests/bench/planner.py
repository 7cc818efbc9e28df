#!/usr/bin/env python3
"""Holds the simulator and the planner to measurements on this machine's processor.

It compares predicted and measured steps for many strategies, and under three memory limits the planner's choice with
a measured grid. All runs take turns of a quarter of a second, so they see the same drift. `calibrate` cannot be
paused, and so runs before, between and after the rounds. It needs psutil.
"""

import argparse
import json
import random
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harness import MIB, RANKS, Config, assignments, describe_machine, launch, output_of, print_table
from race import Racer, race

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
    levels = " and ".join(map(str, sorted(set(recompute["layers"])))) if "layers" in recompute else recompute["level"]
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


def calibrate(file: Path) -> Path:
    output_of([*launch(RANKS), "calibrate", "--set=device=cpu", "--output", file])
    return file


def planned(base: Path, case: Config, hardware: Path) -> Config:
    command = [*launch(0), "plan", base, "--json", f"--ranks={RANKS}", "--hardware", hardware, *assignments(case)]
    return dict(json.loads(output_of(command)))


def racer(base: Path, case: Config, folder: Path) -> Racer:
    run = {"data.train": str(base.with_name("ids.bin")), "output_dir": str(folder), "max_steps": 10**5}
    settings = assignments(case | run | {"save_steps": 0, "logging_steps": 1})
    return Racer([[*launch(RANKS), "train", base, *settings]], TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="of each strategy in a round")
    parser.add_argument("--summary", action="store_true", help="leaves out the table of single strategies")
    options = parser.parse_args()
    limits = [400 * MIB, 240 * MIB, 130 * MIB]
    with tempfile.TemporaryDirectory() as name, ExitStack() as running:
        folder = Path(name)
        base = folder / "base.json"
        base.write_text(json.dumps(BASE))
        ids = random.Random(0).choices(range(2048), k=1 << 18)
        (folder / "ids.bin").write_bytes(b"".join(value.to_bytes(2, "little") for value in ids))
        files = [calibrate(folder / "hardware.json")]
        automatic = [{"strategy": "auto", "memory_limit": limit, "hardware": str(files[0])} for limit in limits]
        cases: list[Config] = [*GRID, *OTHERS, *automatic]
        plans = [planned(base, case, files[0]) for case in cases]
        racers = [running.enter_context(racer(base, case, folder / str(index))) for index, case in enumerate(cases)]
        rounds = []
        for number in range(options.rounds):
            rounds.append(race(dict.fromkeys(racers, options.steps)))
            files.append(calibrate(folder / f"hardware-{number}.json"))
        seconds = [statistics.mean(TOKENS / speed for speed in speeds) for speeds in zip(*rounds, strict=True)]
        predictions = [
            statistics.mean(planned(base, case, file)["predicted_step_s"] for file in files) for case in GRID + OTHERS
        ]

    print(describe_machine())
    errors = {}
    rows = []
    for plan, measured, predicted in zip(plans, seconds, predictions, strict=False):
        name = describe(plan["config"])
        errors[name] = abs(predicted / measured - 1)
        times = [f"{predicted:.3f}", f"{measured:.3f}", f"{predicted / measured - 1:+.0%}"]
        rows.append([name, str(plan["device_bytes"] // MIB), *times])
    if not options.summary:
        print_table(["strategy", "arena, MiB", "predicted, s", "measured, s", "error"], rows)
    worst = max(errors, key=errors.__getitem__)
    summary = [str(len(rows)), f"{statistics.median(errors.values()):.0%}", f"{errors[worst]:.0%}", worst]
    print_table(["strategies", "median error", "largest error", "the strategy with the largest"], [summary])
    rows = []
    for limit, plan, measured in zip(limits, plans[-len(limits) :], seconds[-len(limits) :], strict=True):
        best = min(seconds[index] for index in range(len(GRID)) if plans[index]["device_bytes"] <= limit)
        times = [f"{measured:.3f}", f"{best:.3f}", f"{measured / best:.2f}x"]
        rows.append([str(limit // MIB), describe(plan["config"]), *times])
    print_table(["limit, MiB", "the planner's choice", "its step, s", "the best fixed strategy, s", "ratio"], rows)


if __name__ == "__main__":
    main()
