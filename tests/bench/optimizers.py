#!/usr/bin/env python3
"""What the optimizers learn, and how soon. It needs Debian's fortunes.

8bit  trains the quickstart and fine-tunes SmolLM2 with fp32 and with 8-bit moments, from the same seed.
muon  tunes the rates of AdamW and Muon on the quickstart. It then shortens Muon's schedule while that still reaches
      AdamW's held-out loss. A time is from the first step to the last.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import CONFIGS, PROGRAM, Config, assignments, launch, output_of, printed_table

FORTUNES = "/usr/share/games/fortunes/*.u8"
ADAMW = {"type": "AdamW", "params": {"lr": 3e-3, "betas": [0.9, 0.95], "weight_decay": 0.1}}


@dataclass
class Outcome:
    loss: float
    seconds: float


def train(config: Config, settings: Config) -> Outcome:
    with tempfile.TemporaryDirectory() as name:
        file = Path(name, "config.json")
        file.write_text(json.dumps(config))
        fixed = {"output_dir": f"{name}/run", "save_steps": 0, "logging_steps": 1, "device": "cpu"}
        output_of([*launch(2, PROGRAM), "train", file, *assignments(settings | fixed)])
        lines = [json.loads(line) for line in Path(name, "run/metrics.jsonl").read_text().splitlines()]
    losses = [line["eval_loss"] for line in lines if "eval_loss" in line]
    return Outcome(losses[-1], max(line.get("elapsed_s", 0) for line in lines))


def quickstart(optimizer: Config, steps: int = 1000, seed: int = 42, more: Config | None = None) -> Outcome:
    config = json.loads((CONFIGS / "quickstart.json").read_text()) | {"optimizer": optimizer}
    return train(config, {"max_steps": steps, "seed": seed, "data.eval_fraction": 0.03} | (more or {}))


def smollm2(optimizer: Config) -> Outcome:
    config = {
        "model": {"from": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"train": FORTUNES, "sequence_length": 64, "eval_fraction": 0.002},
        "optimizer": optimizer | {"params": {"lr": 1e-4}},
        "bf16": {"enabled": "auto"},
    }
    return train(config, {"max_steps": 30, "train_batch_size": 4, "train_micro_batch_size_per_gpu": 2})


def eight_bits() -> None:
    with printed_table(["held-out loss", "fp32 moments", "8-bit moments", "difference"]) as rows:
        runs: dict[str, Callable[[Config], Outcome]] = {
            f"the quickstart, seed {seed}": partial(quickstart, seed=seed) for seed in (42, 1, 2)
        }
        for name, run in (runs | {"SmolLM2-135M, 30 steps": smollm2}).items():
            exact, small = (run(ADAMW | {"type": kind}).loss for kind in ("AdamW", "AdamW8bit"))
            rows.append([name, f"{exact:.4f}", f"{small:.4f}", f"{small / exact - 1:+.2%}"])


def muon() -> None:
    with printed_table(["optimizer", "rate", "steps", "held-out loss", "seconds"]) as rows:

        def loss_of(kind: str, rate: float, steps: int) -> float:
            params = {"lr": rate, "betas": [0.9, 0.95], "weight_decay": 0.1}
            outcome = quickstart(
                {"type": kind, "params": params | ({"adam_lr": 6e-3} if kind == "Muon" else {})}, steps
            )
            rows.append([kind, f"{rate:g}", str(steps), f"{outcome.loss:.4f}", f"{outcome.seconds:.1f}"])
            return outcome.loss

        target = min(loss_of("AdamW", rate, 1000) for rate in (3e-3, 6e-3, 1.2e-2))
        loss, rate = min((loss_of("Muon", rate, 500), rate) for rate in (0.02, 0.04, 0.08))
        for steps in (400, 300, 200) if loss <= target else (700, 1000):
            if (loss_of("Muon", rate, steps) <= target) != (loss <= target):
                break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sections = {"8bit": eight_bits, "muon": muon}
    parser.add_argument("section", choices=sections)
    sections[parser.parse_args().section]()


if __name__ == "__main__":
    main()
