#!/usr/bin/env python3
"""Times the preparation of a tenth of a million conversations and of a million, and the start with a warm cache.

A start is a whole run of one step with a tiny model. The peak memory is that of the largest process.
"""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from harness import MIB, PROGRAM, Config, assignments, describe_machine, print_table

TOKENIZER = Path(__file__).resolve().parents[1] / "fixtures/text/qwen"
CONFIG: Config = {
    "model": {"model_type": "gpt2", "vocab_size": 448, "n_embd": 16, "n_layer": 1, "n_head": 2},
    "data": {"tokenizer": str(TOKENIZER), "chat_template": "chatml"},
    "max_steps": 1,
    "save_steps": 0,
}


def write_conversations(path: Path, count: int) -> None:
    with path.open("w") as file:
        for number in range(count):
            question = {"role": "user", "content": f"What do the ranks share in step {number}?"}
            answer = {"role": "assistant", "content": "The ranks share their weights. " * (1 + number % 3)}
            file.write(json.dumps({"messages": [question, answer] * (1 + number % 2)}) + "\n")


def start(folder: Path, rows: Path, length: int) -> tuple[float, int]:
    """Returns the seconds and the peak resident bytes."""
    settings = {"data.train": str(rows), "data.sequence_length": length, "data.cache_dir": str(folder / "cache")}
    settings["output_dir"] = tempfile.mkdtemp(dir=folder)
    began = time.perf_counter()
    command = [str(PROGRAM), "train", str(folder / "run.json"), *assignments(settings)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status != 0:
        raise SystemExit("FAILED")
    return time.perf_counter() - began, usage.ru_maxrss * 1024


def main() -> None:
    table = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "run.json").write_text(json.dumps(CONFIG))
        for count in (100_000, 1_000_000):
            rows = folder / f"{count}.jsonl"
            write_conversations(rows, count)
            seconds, peak = start(folder, rows, 256)
            warm = [f"{start(folder, rows, length)[0]:.2f}" for length in (256, 48)]
            table.append([f"{count:,}", f"{seconds:.1f}", f"{peak / MIB:.0f}", *warm])
    print(describe_machine())
    print_table(["conversations", "cold, s", "peak, MiB", "warm, s", "warm and cut, s"], table)


if __name__ == "__main__":
    main()
