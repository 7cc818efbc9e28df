#!/usr/bin/env python3
"""DPO against TRL, and what shared prefixes gain. It needs requirements.txt, and downloads the model."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil
from harness import MIB, PROGRAM, Config, describe_machine, has_bf16, printed_table
from huggingface_hub import snapshot_download
from race import Racer, race

PAIRS, PROMPT, ANSWER = 4, 192, 64  # pairs in a step, and tokens
ROWS, SYSTEM, OWN = 16, 128, 64


def write_json_lines(file: Path, rows: Sequence[Config]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def time_run(command: Sequence[str | Path], first_line: str, steps: int) -> tuple[float, int]:
    """The seconds from a program's `first_line` to its last step, and its peak RSS."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        start = 0.0
        for line in process.stdout or ():
            start = time.perf_counter() if line.startswith(first_line) else start
            if line.startswith("step ") and int(line.split()[1].split("/")[0]) == steps:
                seconds = time.perf_counter() - start
                status = Path(f"/proc/{process.pid}/status").read_text()
                psutil.Process(process.pid).kill()
                return seconds, 1024 * int(status.partition("VmHWM:")[2].split()[0])
    raise SystemExit(f"{command} ended early")


def compare_dpo(model: str, precision: str, steps: int, folder: Path) -> list[str]:
    draw = random.Random(0)
    sizes = {"prompt_ids": PROMPT, "chosen_ids": ANSWER, "rejected_ids": ANSWER}
    rows = [
        {name: draw.choices(range(1000, 30_000), k=size) for name, size in sizes.items()} for _ in range(PAIRS * steps)
    ]
    write_json_lines(folder / "pairs.jsonl", rows)
    config = {
        "task": "dpo",
        "model": {"from": model},
        "data": {"train": str(folder / "pairs.jsonl"), "cache_dir": str(folder / precision)},
        "train_batch_size": PAIRS,
        "train_micro_batch_size_per_gpu": 1,
        "bf16": precision == "bf16",
        "device": "cpu",
        "logging_steps": 1,
        "save_steps": 0,
        "output_dir": str(folder / precision / "run"),
    }
    (folder / "dpo.json").write_text(json.dumps(config))
    ours = time_run([PROGRAM, "train", folder / "dpo.json"], "reference", steps)
    peer: list[str | Path] = [
        sys.executable,
        Path(__file__).with_name("peer_dpo.py"),
        model,
        folder / "pairs.jsonl",
        precision,
        str(PAIRS),
    ]
    theirs = min(time_run([*peer, str(micro)], "ready", steps) for micro in (1, 2))
    speeds = [f"{len(rows) / seconds:.2f}" for seconds, _ in (ours, theirs)]
    memory = [f"{size / MIB:.0f}" for _, size in (ours, theirs)]
    return [precision, *speeds, f"{theirs[0] / ours[0]:.2f}x", *memory, f"{ours[1] / theirs[1]:.2f}"]


def compare_sharing(model: str, has_system: bool, steps: int, folder: Path) -> list[str]:
    """Half of a row's own tokens are targets."""
    draw = random.Random(0)
    system = draw.choices(range(1000, 30_000), k=SYSTEM if has_system else 0)
    ids = [system + draw.choices(range(1000, 30_000), k=SYSTEM + OWN + 1 - len(system)) for _ in range(ROWS)]
    masked = SYSTEM + OWN // 2
    write_json_lines(
        folder / "rows.jsonl", [{"input_ids": row, "labels": [-100] * masked + row[masked:]} for row in ids]
    )
    config = {"model": {"from": model}, "data": {"train": str(folder / "rows.jsonl")}, "device": "cpu", "save_steps": 0}
    config |= {"train_micro_batch_size_per_gpu": ROWS, "max_steps": 100_000, "logging_steps": 1}
    (folder / "rows.json").write_text(json.dumps(config))

    def racer(shares: str) -> Racer:
        keys = [f"--set=share_prefixes={shares}", f"--set=output_dir={folder}/{has_system}-{shares}"]
        return Racer([[PROGRAM, "train", folder / "rows.json", *keys]], ROWS * (SYSTEM + OWN))

    with racer("true") as shared, racer("false") as apart:
        fast, slow = race({shared: steps * (2 if has_system else 1), apart: steps})
    name = "two thirds are one system prompt" if has_system else "nothing in common"
    return [name, f"{fast:.0f}", f"{slow:.0f}", f"{fast / slow:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["dpo", "prefixes"], help="dpo, prefixes, or by default both")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=2)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # as in the other benchmarks
    print(describe_machine())
    model = snapshot_download(arguments.model, allow_patterns=["*.json", "model.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        if "dpo" in arguments.parts:
            speeds = ["shardwise, pairs/s", "TRL, pairs/s", "ratio"]
            with printed_table(["DPO", *speeds, "shardwise's peak RSS, MiB", "TRL's peak RSS, MiB", "ratio"]) as rows:
                for precision in ["fp32", "bf16"] if has_bf16() else ["fp32"]:
                    rows.append(compare_dpo(model, precision, arguments.steps, Path(folder)))
        if "prefixes" in arguments.parts:
            with printed_table(["rows", "shared, tokens/s", "not shared, tokens/s", "ratio"]) as rows:
                for has_system in (True, False):
                    rows.append(compare_sharing(model, has_system, arguments.steps, Path(folder)))


if __name__ == "__main__":
    main()
