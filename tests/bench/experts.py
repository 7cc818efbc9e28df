#!/usr/bin/env python3
"""Mixtures of experts and Qwen3.5.

speed  races transformers on two cores in fp32, as race.py describes. Each trainer is one process.
plans  predicts QLoRA of Qwen3-30B-A3B on GPUs.
large  takes real QLoRA steps with as many of that model's blocks as --blocks says, and compares memory with the plan.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from contenders import Contenders
from harness import CONFIGS, MIB, PROGRAM, RANKS, Config, assignments, output_of, print_table, printed_table
from peers import LIMIT_STEPS, best_rate
from race import Racer, race

LENGTH = 1024
GIB = 1 << 30
LARGE = CONFIGS / "benchmarks/qwen3_30b_a3b.json"


@dataclass
class Work:
    name: str
    model: Config
    rows: int
    peers: dict[str, list[str]]  # their arguments

    def flops_per_token(self) -> float:
        """Forward and backward. Only the chosen experts count, and causal products count as half."""
        model, width = self.model, self.model["hidden_size"]
        queries, keys = (model[key] * model["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
        attention = 2 * width * (queries + keys) + queries * LENGTH
        if "num_experts" in model:
            mlp = model["num_experts"] + 3 * model["num_experts_per_tok"] * model["moe_intermediate_size"]
            block = attention + width * mlp
        else:
            heads, size = model["linear_num_value_heads"], 128
            delta_net = heads * (width * (5 * size + 2) + size * (3 * size + 2 * 64))
            block = (3 * delta_net + attention + width * queries) / 4 + 3 * width * model["intermediate_size"]
        return float(6 * (model["num_hidden_layers"] * block + width * model["vocab_size"]))


COMMON = {"hidden_size": 1024, "tie_word_embeddings": True}
WORKS = {
    "experts": Work(
        "510M parameters, 8 of 64 experts",
        COMMON
        | {"model_type": "qwen3_moe", "vocab_size": 32000, "num_hidden_layers": 9, "norm_topk_prob": True}
        | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64}
        | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 256},
        rows=2,
        peers={
            "grouped_mm": ["--experts=grouped_mm"],
            "grouped_mm, compiled": ["--experts=grouped_mm", "--compiled"],
            "eager": ["--experts=eager"],
        },
    ),
    "qwen3.5": Work(
        "Qwen3.5-0.8B, 8 blocks",
        COMMON
        | {"model_type": "qwen3_5_text", "vocab_size": 248320, "num_hidden_layers": 8, "intermediate_size": 3584}
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "linear_num_value_heads": 16},
        rows=1,
        peers={"eager": [], "compiled": ["--compiled"]},
    ),
}


def own_racer(contenders: Contenders, work: Work) -> Racer:
    config = {
        "model": work.model,
        "data": {"train": "random", "sequence_length": LENGTH},
        "train_batch_size": work.rows,
        "train_micro_batch_size_per_gpu": work.rows,
        "optimizer": {"params": {"lr": 1e-5}},
        "device": "cpu",
        "threads": RANKS,
        "max_steps": 100_000,
        "save_steps": 0,
        "logging_steps": 1,
    }
    file = contenders.new_folder() / "config.json"
    file.write_text(json.dumps(config | {"output_dir": str(file.parent / "run")}))
    return Racer([[PROGRAM, "train", file]], work.rows * LENGTH)


def speed(contenders: Contenders, works: list[Work], steps: int, peers: list[str] | None) -> None:
    environment = contenders.python_environment() | {"OMP_NUM_THREADS": str(RANKS)}
    header = ["model", "transformers", "its tokens/s", "shardwise's", "speed", "memory", "shardwise's MFU"]
    with printed_table(header) as rows, contenders.limit("peak-fp32") as limit:
        for work in works:
            script = [sys.executable, str(Path(__file__).with_name("peer_transformers.py")), json.dumps(work.model)]
            with own_racer(contenders, work) as ours:
                for name in (name for name in work.peers if peers is None or name in peers):
                    command = [*script, str(work.rows), str(LENGTH), *work.peers[name]]
                    with Racer([command], work.rows * LENGTH, environment) as peer:
                        own, its, _ = race({ours: steps, peer: steps, limit: LIMIT_STEPS})
                        memory = ours.peak_rss_bytes() / peer.peak_rss_bytes()
                    share = own * work.flops_per_token() / (RANKS * best_rate(limit))
                    ratios = [f"{own / its:.2f}x", f"{memory:.2f}x", f"{share:.0%}"]
                    rows.append([work.name, name, f"{its:.0f}", f"{own:.0f}", *ratios])


def plans() -> None:
    rows = []
    for card, limit in (("t4", "6GiB"), ("rtx4090", None)):
        limits = assignments({"host_memory_limit": "32GiB"} | ({"memory_limit": limit} if limit else {}))
        plan = json.loads(output_of([PROGRAM, "plan", LARGE, "--hardware", card, "--json", *limits]))
        sizes = [f"{plan[key] / GIB:.1f}" for key in ("device_bytes", "host_bytes")]
        rows.append([card, *sizes, f"{8 * 2048 / plan['predicted_step_s']:,.0f}"])
    print_table(["QLoRA of Qwen3-30B-A3B", "device, GiB", "host, GiB", "predicted tokens/s"], rows)


def large(folder: Path, blocks: int, length: int) -> None:
    settings = {"model.num_hidden_layers": blocks, "data.sequence_length": length, "train_batch_size": 1}
    settings_of_run = {"max_steps": 2, "logging_steps": 1, "device": "cpu", "output_dir": str(folder)}
    output_of([PROGRAM, "train", LARGE, *assignments(settings | settings_of_run | {"bf16.enabled": True})])
    summary = json.loads((folder / "summary.json").read_text())
    planned, rss = (
        summary["plan"]["device_bytes"] + summary["plan"]["host_bytes"],
        summary["measured"]["peak_rss_bytes"],
    )
    row = [str(blocks), f"{planned / MIB:.0f}", f"{rss / MIB:.0f}", f"{rss / planned - 1:+.1%}"]
    print_table(["blocks of Qwen3-30B-A3B", "plan, MiB", "peak RSS", "RSS against the plan"], [row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("section", choices=["speed", "plans", "large"])
    parser.add_argument("--models", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--peers", nargs="+", help="some of the ways to run transformers, as the table names them")
    parser.add_argument("--steps", type=int, default=1, help="in each race, after one to warm up")
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--length", type=int, default=256, help="of the rows in `large`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if arguments.section == "speed":
            speed(Contenders(Path(name)), [WORKS[key] for key in arguments.models], arguments.steps, arguments.peers)
        elif arguments.section == "plans":
            plans()
        else:
            large(Path(name), arguments.blocks, arguments.length)


if __name__ == "__main__":
    main()
