#!/usr/bin/env python3
"""What `reproducible: true` costs in time and memory, on GPT-2 124M.

Each pair runs at the same time on the same cores, so that the machine's drift hits both.
"""

import statistics
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness import MIB, describe_machine, has_bf16, measure, print_table

STEPS = 5


def compare(settings: dict[str, Any], flag: bool) -> list[str]:
    with ThreadPoolExecutor() as pool:
        usual, other = pool.map(lambda on: measure("train", {**settings, "reproducible": on}, STEPS), (False, flag))
    # The last step of the slower run has the cores to itself.
    ratio = statistics.median(a / b for a, b in zip(usual.step_speeds[:-1], other.step_speeds[:-1], strict=True))
    sizes = (f"{usual.plan[key] // MIB} / {other.plan[key] // MIB}" for key in ("device_bytes", "bytes_sent_per_step"))
    return [f"{ratio:.3f}x", *sizes]


def main() -> None:
    bf16 = {"bf16.enabled": has_bf16()}
    name = "bf16" if bf16["bf16.enabled"] else "fp32"
    cases: dict[str, dict[str, Any]] = {
        "fp32, stage 3": {},
        f"{name}, stage 3": bf16,
        f"{name}, stage 3, one wave": {**bf16, "accumulation_wave": "all"},
        f"{name}, stage 0": {**bf16, "zero_optimization.stage": 0},
    }
    rows = [[label, *compare(settings, True)] for label, settings in cases.items()]
    rows.append([f"noise: {name}, stage 3 against itself", *compare(bf16, False)])
    print(describe_machine())
    print_table(["", "time with the flag", "device arena, MiB", "sent in a step, MiB"], rows)


if __name__ == "__main__":
    main()
