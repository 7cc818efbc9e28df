#!/usr/bin/env python3
"""What each way of saving memory saves and costs, and what `reproducible` costs, on GPT-2 124M at stage 3.

Each variant races the default settings, which have recompute level 1. It needs psutil.
"""

import argparse
import json
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from contenders import SHAPES, Contenders
from harness import MIB, RANKS, Config, assignments, describe_machine, has_bf16, print_table, shardwise
from race import Racer, race

SHAPE = replace(SHAPES["gpt2"], accumulation=1)
OPTIMIZER: Config = {"zero_optimization.offload_optimizer.device": "cpu"}
ALL_OFFLOADS: Config = OPTIMIZER | {"zero_optimization.offload_param.device": "cpu", "offload_activations": True}
VARIANTS: dict[str, Config] = {
    **{f"recompute level {level}": {"recompute.level": level} for level in (0, 2, 3, 4)},
    "optimizer offloaded": OPTIMIZER,
    "level 4, all three offloads": ALL_OFFLOADS | {"recompute.level": 4},
    "`reproducible`": {"reproducible": True},
}
AT_ONCE = 4  # More variants than this would not fit into 24 GiB beside the default.


def row_of(name: str, settings: Config, racer: Racer, time: float) -> list[str]:
    options = ["--json", f"--ranks={RANKS}", *assignments(settings)]
    plan = json.loads(shardwise("plan", SHAPE.config(), *options, ranks=0))
    sizes = [plan["device"]["activations"], plan["device_bytes"], plan["host_bytes"], racer.peak_rss_bytes()]
    return [name, *(f"{size / MIB:.0f}" for size in sizes), f"{time:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each race")
    steps = parser.parse_args().steps
    common: Config = {"bf16.enabled": has_bf16()}
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        contenders = Contenders(Path(folder))
        with contenders.shardwise(SHAPE, common) as default:
            rows.append(row_of("the default: recompute level 1", common, default, 1))
            for first in range(0, len(VARIANTS), AT_ONCE):
                group = {name: common | VARIANTS[name] for name in list(VARIANTS)[first : first + AT_ONCE]}
                with ExitStack() as running:
                    racers = [running.enter_context(contenders.shardwise(SHAPE, own)) for own in group.values()]
                    base, *speeds = race(dict.fromkeys([default, *racers], steps))
                    for (name, settings), racer, speed in zip(group.items(), racers, speeds, strict=True):
                        rows.append(row_of(name, settings, racer, base / speed))
    print(describe_machine())
    sizes = [f"{name}, MiB" for name in ("activations", "device arena", "host arena", "peak RSS")]
    print_table([f"settings, in {'bf16' if common['bf16.enabled'] else 'fp32'}", *sizes, "step time"], rows)


if __name__ == "__main__":
    main()
