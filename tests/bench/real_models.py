#!/usr/bin/env python3
"""Checks shardwise against transformers on published models: fine-tune from JSON Lines, load the result, generate.

Needs torch, transformers and jinja2, and downloads the models (820 MB) if the Hugging Face cache lacks them.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from harness import PROGRAM, output_of, print_table, shardwise
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

TOLERANCE, NEW_TOKENS, EVAL_ROWS = 1e-4, 40, 16
Sample = tuple[list[int], int]  # ids, and how many of them are no targets


def as_row(saying: str, chat: bool) -> dict[str, Any]:
    words = saying.split(" ")
    start, rest = " ".join(words[:4]), " " + " ".join(words[4:])
    if not chat:
        return {"prompt": start, "completion": rest}
    return {"messages": [{"role": "user", "content": f"Go on: {start}"}, {"role": "assistant", "content": saying}]}


def prompt_of(tokenizer: PreTrainedTokenizerFast, row: dict[str, Any]) -> list[int]:
    if "prompt" in row:
        return list(tokenizer(row["prompt"]).input_ids)
    return list(tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, return_dict=False))


def as_sample(tokenizer: PreTrainedTokenizerFast, row: dict[str, Any]) -> Sample:
    prompt = prompt_of(tokenizer, row)
    if "prompt" in row:
        return [*prompt, *tokenizer(row["completion"]).input_ids, tokenizer.eos_token_id], len(prompt)
    # The line end after the last end token is no target.
    return tokenizer.apply_chat_template(row["messages"], return_dict=False)[:-1], len(prompt)


def loss_in_pytorch(model: torch.nn.Module, tokenizer: PreTrainedTokenizerFast, rows: list[dict[str, Any]]) -> float:
    samples = [as_sample(tokenizer, row) for row in rows]
    with torch.no_grad():
        logits = torch.cat([model(torch.tensor([ids])).logits[0, skipped - 1 : -1] for ids, skipped in samples])
    targets = torch.tensor([token for ids, skipped in samples for token in ids[skipped:]])
    return float(torch.nn.functional.cross_entropy(logits.double(), targets))


def compare(source: str, loss: float, rows: list[dict[str, Any]]) -> list[str]:
    model, report = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"] or report["unexpected_keys"]:
        raise SystemExit(f"{source} did not load cleanly: {report}")
    tokenizer = AutoTokenizer.from_pretrained(source)
    theirs = loss_in_pytorch(model, tokenizer, rows)

    same_texts = 0
    for row in rows[:4]:
        prompt = prompt_of(tokenizer, row)
        made = model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)[0, len(prompt) :]
        text = row.get("prompt", "") + tokenizer.decode(made, skip_special_tokens=True) + "\n"
        asked = (
            [f"--prompt={row['prompt']}"]
            if "prompt" in row
            else ["--chat", f"--prompt={row['messages'][0]['content']}"]
        )
        same_texts += text == output_of(
            [PROGRAM, "generate", "--model", source, f"--max-new-tokens={NEW_TOKENS}", *asked]
        )
    verdict = "" if abs(loss - theirs) < TOLERANCE and same_texts == 4 else " FAILED"
    return [f"{loss:.7f}", f"{theirs:.7f}", f"{abs(loss - theirs):.1e}", f"{same_texts} of 4{verdict}"]


def fine_tune(model: str, rows: list[dict[str, Any]], folder: Path) -> list[list[str]]:
    parts = {"eval": rows[:EVAL_ROWS], "train": rows[EVAL_ROWS:]}
    for key, part in parts.items():
        (folder / f"{key}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    config = {
        "model": {"from": model},
        "data": {"cache_dir": str(folder), **{key: str(folder / f"{key}.jsonl") for key in parts}},
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": 3},
        "max_steps": 10,
        "eval_on_start": True,
        "save_steps": 0,
        "save_dtype": "fp32",
        "output_dir": str(folder),
    }
    AutoModelForCausalLM.from_pretrained(model)
    AutoTokenizer.from_pretrained(model)
    shardwise("train", config)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [
        [model, "as published", *compare(model, lines[0]["eval_loss"], parts["eval"])],
        [model, "after 10 steps", *compare(str(folder / "final"), lines[-1]["eval_loss"], parts["eval"])],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fortunes", type=Path, nargs="?", default=Path("/usr/share/games/fortunes/computers"))
    sayings = [" ".join(text.split()) for text in parser.parse_args().fortunes.read_text().split("\n%\n")]
    sayings = [saying for saying in sayings if 8 < saying.count(" ") < 60]
    table = []
    for model, chat in (("openai-community/gpt2", False), ("HuggingFaceTB/SmolLM2-135M-Instruct", True)):
        with tempfile.TemporaryDirectory() as name:
            table += fine_tune(model, [as_row(saying, chat) for saying in sayings], Path(name))
    print_table(["model", "evaluation loss", "shardwise", "transformers", "difference", "same greedy text"], table)
    if any("FAILED" in row[-1] for row in table):
        raise SystemExit("FAILED: a loss or a text differs")


if __name__ == "__main__":
    main()
