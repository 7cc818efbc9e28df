#!/usr/bin/env python3
"""Usage: recipe.py RANKS [KEY=VALUE]...

Takes a few steps of configs/bert_large_squad.json at its full shape, from fresh weights on drawn rows, on GPUs.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder) / "rows.jsonl"
        rest = {"token_type_ids": [0] * 20 + [1] * 364, "start_positions": 100, "end_positions": 103}
        drawn = [random.Random(row).choices(range(30522), k=384) for row in range(24)]
        rows.write_text("".join(json.dumps({"input_ids": ids, **rest}) + "\n" for ids in drawn))
        settings = ["model.from=null", f"data.train={rows}", f"output_dir={folder}/run", "device=cuda", "max_steps=4"]
        settings += ["save_steps=0", "scheduler=null", "fp16.initial_scale_power=10", *sys.argv[2:]]
        program = ["mpirun", "-np", sys.argv[1], "--bind-to", "none", str(ROOT / "build/shardwise")]
        config = str(ROOT / "configs/bert_large_squad.json")
        subprocess.run([*program, "train", config, *(f"--set={setting}" for setting in settings)], check=True)
        losses = [json.loads(line)["loss"] for line in (Path(folder) / "run/metrics.jsonl").read_text().splitlines()]
    if not losses[-1] < losses[0]:
        raise SystemExit(f"the loss on one batch has not fallen: {losses}")


if __name__ == "__main__":
    main()
