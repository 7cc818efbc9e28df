#!/usr/bin/env python3
"""How much faster rows train when most of their tokens are prompt, and so need no logits.

The model is GPT-2's vocabulary over one narrow block, so the head is most of the work. The two kinds of rows take
turns, so that the machine's drift hits both.
"""

import json
import random
import statistics
import tempfile
from pathlib import Path

from harness import GPT2, VOCABULARY, assignments, describe_machine, print_table, shardwise

NO_TARGET = -100
LENGTH = 512
ROWS = 8
STEPS = 6
ROUNDS = 3
SETTINGS = {
    "model.n_layer": 1,
    "model.n_embd": 128,
    "model.n_head": 2,
    "data.sequence_length": LENGTH,
    "train_micro_batch_size_per_gpu": ROWS // 2,
    "gradient_accumulation_steps": 1,
    "max_steps": STEPS + 1,
    "save_steps": 0,
}


def tokens_per_s(prompt_share: float) -> float:
    draws = random.Random(0)
    prompt = round(prompt_share * LENGTH)
    rows = [draws.choices(range(VOCABULARY), k=LENGTH + 1) for _ in range(ROWS)]
    with tempfile.TemporaryDirectory() as name:
        file = Path(name) / "rows.jsonl"
        lines = (json.dumps({"input_ids": ids, "labels": [NO_TARGET] * prompt + ids[prompt:]}) for ids in rows)
        file.write_text("\n".join(lines))
        shardwise("train", GPT2, *assignments({**SETTINGS, "data.train": str(file), "output_dir": name}))
        steps = (Path(name) / "metrics.jsonl").read_text().splitlines()[1:]
    return float(statistics.median(json.loads(step)["tokens_per_s"] for step in steps))


def main() -> None:
    rounds = [(tokens_per_s(0), tokens_per_s(0.9)) for _ in range(ROUNDS)]
    print(describe_machine())
    print_table(
        ["tokens/s, all targets", "nine tenths prompt", "ratio"],
        [[f"{full:,.0f}", f"{prompts:,.0f}", f"{prompts / full:.2f}x"] for full, prompts in rounds],
    )


if __name__ == "__main__":
    main()
