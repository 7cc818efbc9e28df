#!/usr/bin/env python3
"""Checks shardwise against transformers on the published GPT-2 and real text: evaluate, fine-tune, load the result.

Needs torch and transformers, and downloads the model (550 MB) if it is not in the Hugging Face cache.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from harness import print_table, shardwise
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "openai-community/gpt2"
LENGTH, EVAL_SAMPLES, TOLERANCE = 1024, 5, 1e-4


def transformers_loss(source: str, ids: list[int]) -> float:
    model, report = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"] or report["unexpected_keys"]:
        raise SystemExit(f"{source} did not load cleanly: {report}")
    windows = torch.tensor(ids).unfold(0, LENGTH + 1, LENGTH)
    with torch.no_grad():
        losses = [torch.nn.functional.cross_entropy(model(w[None, :-1]).logits[0].double(), w[1:]) for w in windows]
    return float(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", default=Path("/usr/share/games/fortunes/computers"))
    text = parser.parse_args().text.read_text()
    ids = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    parts = {"eval": ids[: EVAL_SAMPLES * LENGTH + 1], "train": ids[EVAL_SAMPLES * LENGTH + 1 :]}
    expected_before = transformers_loss(MODEL, parts["eval"])

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for key, part in parts.items():
            (folder / f"{key}.bin").write_bytes(b"".join(value.to_bytes(2, "little") for value in part))
        config = {
            "model": {"from": MODEL},
            "data": {key: str(folder / f"{key}.bin") for key in parts},
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": {"stage": 3},
            "max_steps": 10,
            "output_dir": name,
        }
        shardwise("eval", config)
        before = json.loads((folder / "eval.json").read_text())["eval_loss"]
        shardwise("train", config)
        after = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
        expected_after = transformers_loss(str(folder / "final"), parts["eval"])
        same_tokenizer = AutoTokenizer.from_pretrained(folder / "final")(text, verbose=False).input_ids == ids

    losses = {"as published": (before, expected_before), "after 10 steps": (after, expected_after)}
    rows = [
        [key, f"{ours:.7f}", f"{theirs:.7f}", f"{abs(ours - theirs):.1e}"] for key, (ours, theirs) in losses.items()
    ]
    print_table(["evaluation loss", "shardwise", "transformers", "difference"], rows)
    if any(abs(ours - theirs) > TOLERANCE for ours, theirs in losses.values()) or after >= before or not same_tokenizer:
        raise SystemExit("FAILED: the losses differ, training did not help, or final/ has another tokenizer")


if __name__ == "__main__":
    main()
