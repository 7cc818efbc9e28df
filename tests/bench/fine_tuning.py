#!/usr/bin/env python3
"""Races fine-tuning on chat-like rows against transformers and PEFT. Each is one process on all cores, and ours gets
the peer's peak RSS as its memory limit. It needs requirements.txt, and downloads the model."""

import argparse
import json
import math
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from contenders import Contenders
from harness import MIB, PROGRAM, Config, describe_machine, has_bf16, only_avx2, printed_table
from huggingface_hub import snapshot_download
from race import Racer, race

BATCH = 8
BESIDE_ARENA = 128 * MIB  # more than our process needs
TUNINGS = {"all weights, against transformers": 0, "LoRA of rank 16, against PEFT": 16}


def write_rows(file: Path) -> int:
    """Lengths are the quantiles of a log-normal around 120 tokens, and 55% of a row is prompt. Returns the tokens that
    are read."""
    draw = random.Random(0)
    logarithms = statistics.NormalDist(math.log(120), 0.5)
    lengths = [round(math.exp(logarithms.inv_cdf((index + 0.5) / BATCH))) for index in range(BATCH)]
    with file.open("w") as out:
        for length in lengths:
            ids, prompt = draw.choices(range(1000, 30_000), k=length), round(0.55 * length)
            print(json.dumps({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}), file=out)
    return sum(lengths) - BATCH


def our_config(model: str, rows: Path, precision: str, rank: int, limit_bytes: int) -> Config:
    config: Config = {
        "model_name_or_path": model,
        "data": {"train": str(rows)},
        "train_batch_size": BATCH,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "weight_decay": 0.01}},
        "gradient_clipping": 1,
        "bf16": {"enabled": precision == "bf16"},
        "tf32": precision == "tf32",
        "strategy": "auto",
        "memory_limit": limit_bytes,
        "device": "cpu",
        "max_steps": 100_000,
        "save_steps": 0,
        "logging_steps": 1,
        "output_dir": str(rows.with_name(precision)),
    }
    return config | ({"lora": {"r": rank, "lora_alpha": 2 * rank}} if rank else {})


def compare(model: str, precisions: list[str], rank: int, steps: int) -> Iterator[list[str]]:
    """A row for each of our precisions. The peer has the first."""
    with tempfile.TemporaryDirectory() as folder:
        rows, config = Path(folder, "rows.jsonl"), Path(folder, "config.json")
        tokens = write_rows(rows)
        script = Path(__file__).with_name("peer_fine_tuning.py")
        environment = Contenders.python_environment() | {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
        with Racer([[sys.executable, script, model, rows, precisions[0], str(rank)]], tokens, environment) as peer:
            race({peer: 1})  # its memory is at its peak once the optimizer has its state
            arena_bytes = peer.peak_rss_bytes() - BESIDE_ARENA
            for precision in precisions:
                config.write_text(json.dumps(our_config(model, rows, precision, rank, arena_bytes)))
                with Racer([[PROGRAM, "train", config]], tokens) as ours:
                    own, theirs = race({ours: 2 * steps, peer: steps})
                    sizes = [f"{racer.peak_rss_bytes() / MIB:.0f}" for racer in (ours, peer)]
                yield [precision, f"{own:.0f}", f"{theirs:.0f}", f"{own / theirs:.2f}x", *sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="timed steps of the peer")
    arguments = parser.parse_args()
    print(describe_machine())
    model = snapshot_download(arguments.model, allow_patterns=["*.json", "model.safetensors"])
    speeds = ["shardwise, tokens/s", "peer, tokens/s", "ratio"]
    header = ["work", "shardwise's precision", *speeds, "shardwise's peak RSS, MiB", "the peer's peak RSS, MiB"]
    with printed_table(header) as rows:
        for tuning, rank in TUNINGS.items():
            with only_avx2():
                rows += (
                    [f"{tuning} in fp32, AVX2", *row] for row in compare(model, ["fp32", "tf32"], rank, arguments.steps)
                )
        for tuning, rank in TUNINGS.items() if has_bf16() else ():
            rows += ([f"{tuning} in bf16", *row] for row in compare(model, ["bf16"], rank, arguments.steps))


if __name__ == "__main__":
    main()
