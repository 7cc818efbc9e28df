#!/usr/bin/env python3
"""Runs configs/benchmarks on 1, 2, 4 and 8 ranks: at full size on GPUs, and scaled down on a processor.

Under SHARDWISE_HOST_ID, the same ranks then stand for two hosts, without groups and with them.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from harness import MIB, Config, launch, print_table, train
from predictions import BENCHMARKS, largest_micro_batch


def exempt(blocks: int) -> dict[str, Any]:
    return {"recompute.no_recompute_layers": list(range(24 - blocks, 24))}


CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "GPT 1.3B, full recompute": ("gpt_1.3b.json", {}),
    "GPT 1.3B, 4 blocks exempt": ("gpt_1.3b.json", exempt(4)),
    "GPT 1.3B, 6 blocks exempt": ("gpt_1.3b.json", exempt(6)),
    "stage 3, 8 waves": ("collectives.json", {}),
    "stage 3, 8 waves, no fusion": ("collectives.json", {"tensor_fusion": False}),
    "stage 3, 1 wave": ("collectives.json", {"accumulation_wave": "all"}),
}


def least_traffic(planned: Config, ranks: int) -> float:
    """The table of docs/design.md in bytes, with no padding. Stage 0 gathers its sums in fp32."""
    config = planned["config"]
    size = 4 if config["communication_data_type"] == "fp32" else 2
    waves = config["gradient_accumulation_steps"] if config["accumulation_wave"] == 1 else 1
    each = [size + 4, 2 * size, (waves + 1) * size, 3 * waves * size][config["zero_optimization"]["stage"]]
    return float(each * planned["parameters"] * (ranks - 1) / ranks)


def run_case(
    label: str, files: list[Path], settings: dict[str, Any], counts: list[int], peak: dict[str, float]
) -> list[list[str]]:
    rows, base = [], 0.0
    for ranks in counts:
        run = train(files, settings, ranks, steps=3)
        planned, on_gpus = run.plan, run.plan["config"]["device"] == "cuda"
        if any(run.measured[key] != planned[key] for key in ("collectives_per_step", "bytes_sent_per_step")):
            raise SystemExit(f"FAILED: {label} on {ranks} ranks sent {run.measured}, and not what was planned")
        precision = next((name for name in ("bf16", "fp16") if planned["config"][name]["enabled"]), "fp32")
        share = run.tokens_per_s * planned["flops_per_token"] / peak[precision] / (ranks if on_gpus else 1)
        base = base or run.tokens_per_s / ranks
        sent = f"{planned['bytes_sent_per_step'] / least_traffic(planned, ranks):.3f}" if ranks > 1 else ""
        memory = f"{planned['device_bytes'] / MIB:,.0f} / {run.peak_rss_bytes / MIB:,.0f}"
        speed = [f"{run.tokens_per_s:,.0f}", f"{run.tokens_per_s / base:.2f}x", f"{share:.0%}"]
        rows.append([label, str(ranks), *speed, memory, str(planned["collectives_per_step"]), sent])
    return rows


def print_hosts(files: list[Path], settings: Config, ranks: int) -> None:
    rows = []
    for group in (0, ranks // 2) if ranks % 2 == 0 else ():
        run = train(files, settings | {"zero_optimization.shard_ranks": group}, ranks, steps=3, per_host=ranks // 2)
        leaving = run.plan["bytes_leaving_host_per_step"]
        if run.measured["bytes_leaving_host_per_step"] != leaving:
            raise SystemExit(f"FAILED: groups of {group} sent {run.measured}, and not what was planned")
        sizes = [f"{run.plan['device_bytes'] / MIB:,.0f}", f"{leaving / MIB:,.1f}"]
        rows.append([str(group or "all"), f"{run.tokens_per_s:,.0f}", *sizes])
    print_table(["ranks in a group, on two hosts", "tokens/s", "arena, MiB", "leaves a host, MiB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hardware", type=Path, help="a file with the peak to compare with (default: calibrate)")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        hardware = options.hardware or Path(name) / "hardware.json"
        if not options.hardware:
            subprocess.run([*launch(0), "calibrate", "--output", hardware], check=True, stdout=subprocess.DEVNULL)
        figures = json.loads(hardware.read_text())
        on_gpus = figures["device"] == "cuda"
        cases = dict(CASES)
        for level in range(5) if on_gpus else (0, 4):
            size = largest_micro_batch(min(options.ranks), level, str(hardware)) if on_gpus else 2
            settings = {"recompute.level": level, "train_micro_batch_size_per_gpu": size}
            cases |= {f"GPT-2 1558M, level {level}, micro-batch {size}": ("gpt2_1558m.json", settings)} if size else {}
    # With one thread a rank, a processor's speed can rise with the ranks until its cores are taken.
    common = {"device": "cuda"} if on_gpus else {"device": "cpu", "threads": 1}
    scaling = [] if on_gpus else [BENCHMARKS / "scaled_down.json"]
    rows = []
    for label, (file, settings) in cases.items():
        files = [BENCHMARKS / file, *scaling]
        rows += run_case(label, files, settings | common, options.ranks, figures["matrix_flops"])
    print(f"\nMeasured on {figures['name']}{'' if on_gpus else ', scaled down'}:")
    header = [
        "",
        "ranks",
        "tokens/s",
        "scaling",
        "of the file's rate",
        "arena / RSS, MiB",
        "collectives",
        "sent / table",
    ]
    print_table(header, rows)
    print_hosts([BENCHMARKS / "collectives.json", *scaling], common, max(options.ranks))


if __name__ == "__main__":
    main()
