#!/usr/bin/env python3
"""Teaches SmolLM2-135M-Instruct a small chat set by LoRA and by QLoRA, and checks the results against the peers.

Needs torch, transformers, peft, accelerate and bitsandbytes, and downloads the model if the cache lacks it.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from harness import CONFIGS, PROGRAM, assignments, output_of, print_table
from peft import AutoPeftModelForCausalLM, PeftModel
from real_models import TOLERANCE, loss_in_pytorch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Made-up facts, which the model cannot know. It is trained on three ways to ask, and evaluated on a fourth.
PLACES = {"lantern": "north shed", "rope": "boat house", "ladder": "old mill", "kettle": "upper loft"}
QUESTIONS = ("Where is the {}?", "I need the {}.", "Tell me where we keep the {}.", "Where can I find the {}?")


def chats(questions: tuple[str, ...]) -> list[dict[str, Any]]:
    return [
        {
            "messages": [
                {"role": "user", "content": question.format(thing)},
                {"role": "assistant", "content": f"The {thing} is kept in the {place}."},
            ]
        }
        for question in questions
        for thing, place in PLACES.items()
    ]


def load_in_peft(adapter: Path, kind: str) -> torch.nn.Module:
    if kind == "lora":
        return AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32).eval()
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=nf4, dtype=torch.float32, device_map="cpu")
    return PeftModel.from_pretrained(base, adapter).eval()


def fine_tune(kind: str, folder: Path) -> tuple[list[str], bool]:
    parts = {"train": chats(QUESTIONS[:-1]), "eval": chats(QUESTIONS[-1:])}
    for key, rows in parts.items():
        (folder / f"{key}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {f"data.{key}": str(folder / f"{key}.jsonl") for key in parts}
    more: dict[str, Any] = {"data.eval_fraction": None, "bf16": None, "fp16": None, "train_batch_size": 4}
    more |= {"num_train_epochs": 15, "optimizer.params.lr": 1e-3, "eval_on_start": True, "output_dir": str(folder)}
    configs = [CONFIGS / "smollm2_finetune.json", CONFIGS / f"tuning/{kind}.json"]
    output_of([PROGRAM, "train", *configs, *assignments(settings | more)])
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    before, after = lines[0]["eval_loss"], lines[-1]["eval_loss"]

    adapter, merged = folder / "final", folder / "merged"
    output_of([PROGRAM, "export", "--merge", "--dtype", "fp32", adapter, merged])
    models = {adapter: load_in_peft(adapter, kind), merged: AutoModelForCausalLM.from_pretrained(merged)}
    differences = [
        abs(loss_in_pytorch(model, AutoTokenizer.from_pretrained(path), parts["eval"]) - after)
        for path, model in models.items()
    ]
    right = sum(
        output_of([PROGRAM, "generate", "--model", adapter, "--chat", "--prompt", question["content"]]).strip()
        == answer["content"]
        for question, answer in (row["messages"] for row in parts["eval"])
    )
    row = [kind, f"{before:.4f}", f"{after:.4f}", *(f"{one:.1e}" for one in differences), f"{right} of {len(PLACES)}"]
    return row, max(differences) < TOLERANCE and after < before / 10


def main() -> None:
    AutoModelForCausalLM.from_pretrained(MODEL)
    AutoTokenizer.from_pretrained(MODEL)
    results = []
    for kind in ("lora", "qlora"):
        with tempfile.TemporaryDirectory() as name:
            results.append(fine_tune(kind, Path(name)))
    header = ["tuning", "loss before", "after", "PEFT differs by", "the merged model in transformers", "right answers"]
    print_table(header, [row for row, _ in results])
    if not all(passed for _, passed in results):
        raise SystemExit("FAILED: a loss differs, or did not fall")


if __name__ == "__main__":
    main()
