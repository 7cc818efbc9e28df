#!/usr/bin/env python3
"""Runs `shardwise bench` on configs/benchmarks: at full size on GPUs, and scaled down on a processor.

It then compares each case's traffic with the schedule's table, and takes the ranks for two hosts.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from harness import MIB, Config, launch, launch_as_hosts, output_of, print_table
from predictions import largest_micro_batch

Case = dict[str, Any]

COMPARISONS = {
    "gpt_1.3b": ["recompute.no_recompute_layers=[],[20,21,22,23],[18,19,20,21,22,23]"],
    "collectives": ["tensor_fusion=true,false", "accumulation_wave=1,all"],
}


def least_traffic(planned: Config, ranks: int) -> float:
    """The table of docs/design.md in bytes, with no padding. Stage 0 gathers its sums in fp32."""
    config = planned["config"]
    size = 4 if config["communication_data_type"] == "fp32" else 2
    waves = config["gradient_accumulation_steps"] if config["accumulation_wave"] == 1 else 1
    each = [size + 4, 2 * size, (waves + 1) * size, 3 * waves * size][config["zero_optimization"]["stage"]]
    return float(each * planned["parameters"] * (ranks - 1) / ranks)


def bench(start: list[str | Path], arguments: list[str], settings: list[str]) -> list[Case]:
    """Fails unless each case has sent what its plan says."""
    output = output_of([*start, "bench", *arguments, "--json", *(f"--set={setting}" for setting in settings)])
    cases: list[Case] = json.loads(output)["cases"]
    for case in cases:
        for key in ("collectives_per_step", "bytes_sent_per_step", "bytes_leaving_host_per_step"):
            if case["status"] == "measured" and case[key] != case["plan"][key]:
                raise SystemExit(f"FAILED: {case['set']} on {case['ranks']} ranks misses the plan's {key}")
    return cases


def row_of(name: str, case: Case) -> list[str]:
    label = ", ".join([name, *(f"{key.split('.')[-1]} {json.dumps(value)}" for key, value in case["set"].items())])
    ranks = case["ranks"]
    if case["status"] != "measured":
        return [label, str(ranks), *[case["status"]] * 7]
    memory = case["gpu_memory"] or case["host_memory"]
    return [
        label,
        str(ranks),
        f"{case['tokens_per_s']:,.0f}",
        f"{case['scaling_efficiency']:.0%}",
        f"{case['mfu']:.0%}",
        f"{memory['planned_bytes'] / MIB:,.0f} / {memory['peak_bytes'] / MIB:,.0f}",
        f"{case['collectives_per_step']:,}",
        f"{case['bytes_sent_per_step'] / least_traffic(case['plan'], ranks):.3f}" if ranks > 1 else "sends nothing",
        f"{case['bytes_leaving_host_per_step'] / MIB:,.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hardware", type=Path, help="a file with the peak to compare with (default: calibrate)")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        hardware = options.hardware or Path(folder) / "hardware.json"
        if not options.hardware:
            output_of([*launch(0), "calibrate", "--output", hardware])
        figures = json.loads(hardware.read_text())
        on_gpus = figures["device"] == "cuda"
        common = [f"--hardware={hardware}", f"--set=device={figures['device']}", "--steps=5"]
        common += [] if on_gpus else ["scaled_down"]
        runs = [(name, name, settings) for name, settings in COMPARISONS.items()]
        for level in range(5) if on_gpus else (0, 4):
            size = largest_micro_batch(min(options.ranks), level, str(hardware)) if on_gpus else 2
            settings = [f"recompute.level={level}", f"train_micro_batch_size_per_gpu={max(size, 1)}"]
            runs.append((f"gpt2_1558m, level {level}, micro-batch {max(size, 1)}", "gpt2_1558m", settings))

        counts = f"--ranks={','.join(map(str, options.ranks))}"
        rows = [
            row_of(label, case)
            for label, name, settings in runs
            for case in bench(launch(0), [name, *common, counts], settings)
        ]
        if (most := max(options.ranks)) % 2 == 0:
            groups = [f"zero_optimization.shard_ranks={most},{most // 2}"]
            cases = bench(launch_as_hosts(most, most // 2), ["collectives", *common], groups)
            rows += [row_of("collectives on two hosts", case) for case in cases]
    print(f"Measured on {figures['name']}{'' if on_gpus else ', scaled down'}:")
    speed, traffic = ["tokens/s", "scaling", "MFU"], ["collectives", "sent / table", "leaves a host, MiB"]
    print_table(["case", "ranks", *speed, "planned / peak, MiB", *traffic], rows)


if __name__ == "__main__":
    main()
