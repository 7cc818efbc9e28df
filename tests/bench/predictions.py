#!/usr/bin/env python3
"""What `plan` says of GPUs and clusters. It needs no GPU.

It sets predicted speeds beside published ones, counts the bytes that leave a host, and times the planner itself.
"""

import argparse
import json
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from harness import CONFIGS, Config, assignments, launch, print_table

BENCHMARKS = CONFIGS / "benchmarks"
WORKLOADS = CONFIGS.parent / "tests/gpu/workloads"
LLAMA_8B, LLAMA_70B = BENCHMARKS / "llama_8b.json", BENCHMARKS / "llama_70b.json"


def plan(file: Path, ranks: int, hardware: str, settings: Config) -> Config | None:
    """None if it does not fit."""
    arguments = ["plan", str(file), "--json", f"--ranks={ranks}", f"--hardware={hardware}"]
    done = subprocess.run([*launch(0), *arguments, *assignments(settings)], capture_output=True, text=True, check=False)
    if done.returncode != 0 and "device arena needs" not in done.stderr:
        raise SystemExit(done.stderr)
    return None if done.returncode else dict(json.loads(done.stdout))


def largest_micro_batch(ranks: int, level: int, hardware: str) -> int:
    """Of GPT-2 1558M."""
    low, high = 0, 1024
    while low < high:
        middle = (low + high + 1) // 2
        settings = {"recompute.level": level, "train_micro_batch_size_per_gpu": middle}
        fits = plan(BENCHMARKS / "gpt2_1558m.json", ranks, hardware, settings)
        low, high = (middle, high) if fits else (low, middle - 1)
    return low


def run(length: int, micro_batch: int, stage: int, level: int, accumulation: int = 1) -> Config:
    return {
        "strategy": "manual",
        "train_batch_size": None,
        "bf16.enabled": True,
        "fp16.enabled": False,
        "data.sequence_length": length,
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_accumulation_steps": accumulation,
        "zero_optimization.stage": stage,
        "recompute.level": level,
    }


@dataclass
class Published:
    source: str
    work: str
    file: Path
    hardware: str
    ranks: int
    settings: Config  # as near to the source's as shardwise has
    tokens_per_s: int  # of each GPU


LORA = {"lora.r": 8}
QLORA = LORA | {"quantization": "nf4"}
SMALL_STATE = {"bf16.bf16_master_weights_and_grads": True, "bf16.bf16_optimizer_states": True}
GPT2, GPT_1B = WORKLOADS / "gpt2_124m.json", BENCHMARKS / "gpt_1.3b.json"
QWEN = WORKLOADS / "qwen2.5_1.5b.json"
PUBLISHED = [
    Published("torchtitan", "Llama 8B, T 8192", LLAMA_8B, "h100", 8, run(8192, 2, 3, 3), 6_667),
    Published("torchtitan", "Llama 8B, T 8192", LLAMA_8B, "h100", 128, run(8192, 2, 3, 3), 6_514),
    Published("llm.c", "GPT-2 124M, T 1024", GPT2, "h100", 1, run(1024, 64, 0, 0, 8), 460_000),
    Published("llmq", "Qwen2.5 1.5B, T 1024", QWEN, "h100", 1, run(1024, 16, 0, 1, 8) | SMALL_STATE, 58_900),
    Published("torchtitan", "Llama 8B, T 8192", LLAMA_8B, "a100-80gb", 64, run(8192, 1, 3, 2), 2_973),
    Published("torchtitan", "Llama 70B, T 8192", LLAMA_70B, "a100-80gb", 64, run(8192, 1, 3, 4), 331),
    Published("llm.c", "GPT-2 124M, T 1024", GPT2, "a100-80gb", 8, run(1024, 64, 1, 0), 218_000),
    Published("PaddleFleetX", "GPT 1.3B, T 1024", GPT_1B, "a100", 1, {}, 14_954),
    Published("PaddleFleetX", "GPT 1.3B, T 1024", GPT_1B, "a100", 8, {}, 14_171),
    Published("torchtune", "Llama 8B, LoRA, T 2048", LLAMA_8B, "rtx4090", 1, run(2048, 2, 0, 4) | LORA, 3_083),
    Published("torchtune", "Llama 8B, QLoRA, T 2048", LLAMA_8B, "rtx4090", 1, run(2048, 2, 0, 4) | QLORA, 2_413),
]


def print_published() -> None:
    rows = []
    for one in PUBLISHED:
        planned = plan(one.file, one.ranks, one.hardware, one.settings) or {}
        config = planned["config"]
        speed = config["train_batch_size"] * config["data"]["sequence_length"] / planned["predicted_step_s"] / one.ranks
        figures = [f"{speed:,.0f}", f"{planned['predicted_mfu']:.0%}", f"{one.tokens_per_s:,} ({one.source})"]
        rows.append([one.work, f"{one.ranks} x `{one.hardware}`", *figures, f"{speed / one.tokens_per_s:.2f}"])
    print_table(["work", "on", "predicted tokens/s a GPU", "MFU", "published", "ratio"], rows)


def print_micro_batches() -> None:
    """For one A100, llm.c reports 10 at level 0 and 12 at level 1."""
    rows = [[str(ranks), *(str(largest_micro_batch(ranks, level, "a100")) for level in range(5))] for ranks in (1, 8)]
    print_table(["A100s", *(f"GPT-2 1558M's largest micro-batch at level {level}" for level in range(5))], rows)


def print_traffic() -> None:
    """Llama 8B on 8 hosts of 8 H100s, with one adapter of 400 Gbit/s in each."""
    rows = []
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(json.loads((CONFIGS / "hardware/h100.json").read_text()) | {"network_bandwidth": 50e9}, file)
        file.flush()
        for waves, group in ((1, 0), (4, 0), (1, 8), (4, 8)):
            settings = run(8192, 1, 3, 1, waves) | {"zero_optimization.shard_ranks": group}
            planned = plan(LLAMA_8B, 64, file.name, settings) or {}
            copies = planned["bytes_leaving_host_per_step"] / (2 * planned["parameters"] * 7 / 8)
            figures = [f"{copies:.2f}", f"{planned['device_bytes'] / 2**30:.1f}", f"{planned['predicted_step_s']:.2f}"]
            rows.append([str(group or "all"), str(waves), *figures])
    header = ["leaves a host, in 7/8 of the bf16 model", "device arena, GiB", "predicted step, s"]
    print_table(["ranks in a group", "waves", *header], rows)


def print_planning_times() -> None:
    rows = []
    for ranks in (32, 512, 16_384):
        start = time.perf_counter()
        plan(LLAMA_70B, ranks, "h100", {"train_batch_size": max(512, ranks)})
        rows.append([f"{ranks:,}", f"{time.perf_counter() - start:.1f}"])
    print_table(["H100s", "seconds to plan Llama 70B with `strategy: auto`"], rows)


def main() -> None:
    sections = {
        "published": print_published,
        "micro-batches": print_micro_batches,
        "traffic": print_traffic,
        "planning": print_planning_times,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    for name in parser.parse_args().only:
        sections[name]()


if __name__ == "__main__":
    main()
