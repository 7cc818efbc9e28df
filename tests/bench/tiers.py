#!/usr/bin/env python3
"""What the ways to train beyond RAM cost: a step with its state on a disk, a save in the background, and state in bf16.

Files go into the temporary folder, so set TMPDIR to a folder on the disk that is to be measured.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from harness import (
    CONFIGS,
    MIB,
    PROGRAM,
    RANKS,
    Config,
    assignments,
    describe_machine,
    has_bf16,
    launch,
    measure,
    output_of,
    print_table,
)

OPTIMIZER, PARAMETERS = "zero_optimization.offload_optimizer.", "zero_optimization.offload_param."
SMALL_STATE: Config = {"bf16.bf16_master_weights_and_grads": True, "bf16.bf16_optimizer_states": True}
GPT2_774M: Config = {"model.n_embd": 1280, "model.n_layer": 36, "model.n_head": 20}


def disk_rates(folder: str) -> tuple[float, float]:
    """Bytes a second, read and written."""
    path = Path(folder) / "hardware.json"
    output_of([*launch(RANKS), "calibrate", "--set=device=cpu", "--output", path, "--nvme-path", folder])
    figures = json.loads(path.read_text())
    return figures["disk_read_bandwidth"], figures["disk_write_bandwidth"]


def disk(accumulations: list[int], wave: str) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        reads, writes = disk_rates(folder)
        print(f"The disk reads {reads / 1e9:.2f} GB/s and writes {writes / 1e9:.2f} GB/s.\n")
        for accumulation in accumulations:
            common = GPT2_774M | {
                "bf16.enabled": True,
                "recompute.level": 4,
                "accumulation_wave": 1 if wave == "1" else wave,
            }
            common |= {"gradient_accumulation_steps": accumulation}
            on_disk = {f"{OPTIMIZER}device": "nvme", f"{PARAMETERS}device": "nvme", f"{OPTIMIZER}nvme_path": folder}
            tokens = 1024 * RANKS * accumulation
            compute = tokens / measure("train", common, steps=2).tokens_per_s
            result = measure("train", common | on_disk, steps=2)
            plan, step = result.plan, tokens / result.tokens_per_s
            transfers = RANKS * (
                plan["disk_bytes_read_per_step"] / reads + plan["disk_bytes_written_per_step"] / writes
            )
            times = [f"{seconds:.1f}" for seconds in (compute, transfers, step)]
            rss = RANKS * result.peak_rss_bytes // MIB
            rows.append([str(tokens), *times, f"{step / max(compute, transfers):.2f}x", str(rss)])
    header = ["tokens a step", "in RAM, s", "its bytes at the disk's rates, s", "on the disk, s", "over the longer"]
    print_table([*header, "peak RSS of both ranks, MiB"], rows)


def pauses(background: bool, steps: int, every: int) -> list[float]:
    """The seconds that each save adds to a run of GPT-2 124M: its pause, and what the next steps lose to its writer."""
    settings = {"bf16.enabled": has_bf16(), "gradient_accumulation_steps": 1}
    result = measure("train", settings | {"save_in_background": background, "save_steps": every}, steps=steps)
    seconds = [1024 * RANKS / speed for speed in result.step_speeds]
    calm = statistics.median(seconds[every - 2 :: every])
    saves = (steps + 1) // every
    return [result.measured["save_pause_s"] / saves, (sum(seconds) - calm * len(seconds)) / saves]


def saves() -> None:
    direct, background = (pauses(kind, steps=18, every=4) for kind in (False, True))
    rows = [
        [name, f"{pause:.2f}", f"{pause / direct[0]:.2f}x", f"{lost:.2f}"]
        for name, (pause, lost) in (("direct", direct), ("in the background", background))
    ]
    print_table(["a save", "training stands still, s", "over a direct one", "later steps are slower by, s"], rows)


def small_state() -> None:
    rows = []
    losses: list[float] = []
    for name, settings in (("fp32", {}), ("bf16", SMALL_STATE)):
        with tempfile.TemporaryDirectory() as folder:
            own = assignments(settings | {"output_dir": folder})
            output_of([PROGRAM, "train", CONFIGS / "quickstart.json", "--ranks", str(RANKS), *own])
            lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
        losses.append(statistics.mean(json.loads(line)["loss"] for line in lines[-100:]))
        rows.append([name, f"{losses[-1]:.4f}", f"{losses[-1] / losses[0] - 1:+.2%}"])
    print_table(["the quickstart's state", "mean loss of the last 100 steps", "against fp32"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sections = parser.add_subparsers(dest="section", required=True)
    of_disk = sections.add_parser("disk")
    of_disk.add_argument("--accumulations", type=int, nargs="+", default=[1, 2])
    of_disk.add_argument("--wave", choices=("1", "all"), default="1")
    sections.add_parser("saves")
    sections.add_parser("bf16", help="needs Debian's fortunes, as the quickstart does")
    arguments = parser.parse_args()
    print(describe_machine())
    if arguments.section == "disk":
        disk(arguments.accumulations, arguments.wave)
    elif arguments.section == "saves":
        saves()
    else:
        small_state()


if __name__ == "__main__":
    main()
