#!/usr/bin/env python3
"""Follows the advice that involves transformers or PEFT, and checks that they load the model that was trained.

Needs torch, transformers and peft, and downloads SmolLM2-135M-Instruct if the cache lacks it.
"""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import PROGRAM, assignments, output_of, print_table
from peft import AutoPeftModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-4
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"port": {"type": "string"}}}}]
TURNS = [
    {"role": "user", "content": "When is high tide?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "14:05"},
    {"role": "assistant", "content": "At five past two.<sure>"},
]


def run(command: str, folder: Path, settings: dict[str, Any]) -> None:
    (folder / "empty.json").write_text("{}")
    output_of([PROGRAM, command, folder / "empty.json", *assignments({"output_dir": str(folder / "out"), **settings})])


def evaluate(folder: Path, model: Path, row: dict[str, list[int]]) -> float:
    (folder / "row.jsonl").write_text(json.dumps(row))
    run("eval", folder, {"model.from": str(model), "data.eval": str(folder / "row.jsonl")})
    return float(json.loads((folder / "out/eval.json").read_text())["eval_loss"])


def loss_in(model: torch.nn.Module, row: dict[str, list[int]]) -> float:
    with torch.no_grad():
        return float(model.eval()(**{name: torch.tensor([ids]) for name, ids in row.items()}).loss)


def gemma_advice(folder: Path) -> tuple[float, float]:
    """The refusal of a Gemma 3 folder that reads images ends with a line of Python."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {**sizes, "vocab_size": 64, "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.3}
    vision = {**sizes, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.save_pretrained(folder / "whole")
    refusal = subprocess.run([PROGRAM, "generate", "--model", folder / "whole", "--prompt=a"], capture_output=True)
    names = {"Gemma3ForCausalLM": transformers.Gemma3ForCausalLM, "FOLDER": folder / "whole", "NEW": folder / "text"}
    exec(refusal.stderr.decode().splitlines()[-1].strip(), names)
    row = {key: list(range(3, 40)) for key in ("input_ids", "labels")}
    return evaluate(folder, folder / "text", row), loss_in(whole, row)


def adapter_with_calls_and_new_tokens(folder: Path) -> tuple[float, float]:
    (folder / "chat.jsonl").write_text(json.dumps({"messages": TURNS, "tools": TOOLS}))
    data = {"train": str(folder / "chat.jsonl"), "chat_template": "chatml", "add_special_tokens": ["<sure>"]}
    lora = {"r": 4, "modules_to_save": ["embed_tokens", "lm_head"]}
    run("train", folder, {"model.from": MODEL, "data": data, "lora": lora, "learning_rate": 1e-3, "save_steps": 0})
    final = folder / "out/final"
    output_of([PROGRAM, "tokenize", f"--tokenizer={final}", f"--output={folder}/ids.jsonl", folder / "chat.jsonl"])
    row = json.loads((folder / "ids.jsonl").read_text())
    theirs = transformers.AutoTokenizer.from_pretrained(final).apply_chat_template(TURNS, tools=TOOLS)["input_ids"]
    if theirs != row["input_ids"]:
        raise SystemExit("transformers renders the saved template otherwise.")
    return evaluate(folder, final, row), loss_in(AutoPeftModelForCausalLM.from_pretrained(final, dtype="float32"), row)


def main() -> None:
    torch.manual_seed(0)
    losses = {}
    for check in (gemma_advice, adapter_with_calls_and_new_tokens):
        with tempfile.TemporaryDirectory() as folder:
            losses[check.__name__] = check(Path(folder))
    rows = [[name, f"{ours:.6f}", f"{theirs:.6f}"] for name, (ours, theirs) in losses.items()]
    print_table(["", "shardwise's loss", "theirs"], rows)
    if any(abs(ours - theirs) > TOLERANCE for ours, theirs in losses.values()):
        raise SystemExit("The losses differ.")


if __name__ == "__main__":
    main()
