#!/usr/bin/env python3
"""Kills a random rank of a run at a random moment, again and again, and restarts it on a random number of ranks.

In the end the run must have the bits of one that was never disturbed, and no start may have gone back behind the
newest checkpoint.
"""

import argparse
import contextlib
import json
import os
import random
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

FIXTURES = Path(__file__).resolve().parent / "fixtures"
ENVIRONMENT = {**os.environ, "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
# Saves are so frequent that they take much of the time, and so many of the kills.
SETTINGS = [
    *("reproducible=true", "bf16.enabled=true", "data.shuffle=true", "model.attn_pdrop=0.1", "model.resid_pdrop=0.1"),
    *("train_micro_batch_size_per_gpu=1", "scheduler.params.total_num_steps=5000", "device=cpu"),
    *("save_steps=2", "eval_steps=7", "logging_steps=1"),
]


def command(program: Path, ranks: int, folder: Path, settings: list[str]) -> list[str | Path]:
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)]
    quick = ["--mca", "pml", "ob1", "--mca", "odls_base_sigkill_timeout", "0"]
    assignments = [f"--set={setting}" for setting in (*SETTINGS, f"output_dir={folder}", *settings)]
    return [*launcher, *quick, program, "train", "tied/config.json", *assignments]


def newest_checkpoint(folder: Path) -> int:
    names = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*"))
    return max((int(name[1]) for name in names if name), default=0)


def children_of(parent: int) -> list[int]:
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{parent}\n" in status.read_text():
                found.append(int(status.parent.name))
    return sorted(found)


def start_and_kill(program: Path, folder: Path, disk: Path, draw: random.Random) -> bool:
    """Returns whether the kill cut a save off."""
    newest, ranks = newest_checkpoint(folder), draw.choice([1, 2, 3, 4, 6])
    stage, devices = draw.randrange(4), ["cpu", "nvme", "none"]
    strategy = [
        f"zero_optimization.stage={stage}",
        f"zero_optimization.offload_optimizer.device={draw.choice(devices)}",
        f"zero_optimization.offload_optimizer.ratio={draw.choice([0.5, 1])}",
        f"zero_optimization.offload_optimizer.nvme_path={disk}",
        f"zero_optimization.offload_param.device={draw.choice(devices) if stage == 3 else 'none'}",
        f"save_in_background={draw.choice(['true', 'true', 'false'])}",
        f"accumulation_wave={draw.choice([1, 2])}",
    ]
    arguments = command(program, ranks, folder, ["max_steps=100000000", *strategy])
    pipes = subprocess.PIPE, subprocess.STDOUT
    with subprocess.Popen(arguments, cwd=FIXTURES, env=ENVIRONMENT, text=True, stdout=pipes[0], stderr=pipes[1]) as job:
        # Its first line comes just before the checkpoint is loaded.
        output = job.stdout.readline() if job.stdout else ""
        time.sleep(draw.uniform(0, 0.3))
        victims = children_of(job.pid)
        if len(victims) != ranks:
            job.terminate()
            raise SystemExit(f"FAILED: the run ended by itself:\n{output}{job.communicate()[0]}")
        os.kill(draw.choice(victims), signal.SIGKILL)
        output += job.stdout.read() if job.stdout else ""
    first_step = re.search(r"step +(\d+)/\d+  loss", output)
    if "damaged" in output or (first_step and int(first_step[1]) != newest + 1) or newest_checkpoint(folder) < newest:
        raise SystemExit(f"FAILED: the newest checkpoint was that of step {newest}, and then:\n{output}")
    if any(disk.iterdir()):
        raise SystemExit("FAILED: the run left a file in nvme_path")
    return any(folder.glob("checkpoint-*.partial"))


def finish(program: Path, ranks: int, folder: Path, settings: list[str]) -> tuple[list[object], bytes]:
    arguments = command(program, ranks, folder, settings)
    subprocess.run(arguments, cwd=FIXTURES, env=ENVIRONMENT, check=True, stdout=subprocess.DEVNULL)
    lines = [
        json.loads(line) | {"tokens_per_s": 0, "elapsed_s": 0}
        for line in (folder / "metrics.jsonl").read_text().splitlines()
    ]
    return lines, (folder / "final/model.safetensors").read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 30))
    parser.add_argument("--program", type=Path, default=FIXTURES.parents[1] / "build/shardwise")
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    draw, program = random.Random(options.seed), options.program.resolve()
    with tempfile.TemporaryDirectory() as name:
        disturbed, disk = Path(name) / "disturbed", Path(name) / "disk"
        disk.mkdir()
        in_saves = sum(start_and_kill(program, disturbed, disk, draw) for _ in range(options.kills))
        steps = newest_checkpoint(disturbed) + 5
        outcome = finish(program, 3, disturbed, [f"max_steps={steps}"])
        if outcome != finish(program, 1, Path(name) / "calm", [f"max_steps={steps}", "save_steps=0"]):
            raise SystemExit("FAILED: the log or the weights differ from those of an undisturbed run")
    print(f"{options.kills} kills, {in_saves} of them in a save: after {steps} steps, the same log and weights.")


if __name__ == "__main__":
    main()
