#!/usr/bin/env python3
"""Whether real models learn the later tasks, on sentences from the docstrings of Python's standard library. It needs
requirements.txt, and downloads the models."""

import ast
import json
import random
import sysconfig
import tempfile
from pathlib import Path

import datasets
import transformers
from harness import Config, describe_machine, printed_table, shardwise

PACKAGES = ["asyncio", "email", "logging", "tkinter"]
EACH, HELD_OUT = 150, 120
BERT, SMOL = "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"


def sentences() -> list[Config]:
    """Each with its function's name, and labelled with its package."""
    rows, draw = [], random.Random(0)
    for label, package in enumerate(PACKAGES):
        found = {}
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    words = (ast.get_docstring(node) or "").split("\n\n")[0].split()
                    if 5 <= len(words) <= 24:
                        found[" ".join(words)] = node.name
        chosen = draw.sample(sorted(found), min(EACH, len(found)))
        rows += [{"text": text, "name": found[text], "label": label} for text in chosen]
    draw.shuffle(rows)
    return rows


def evaluations(config: Config, rows: list[Config], held_out: int) -> list[Config]:
    with tempfile.TemporaryDirectory() as name:
        files = {"eval": rows[:held_out], "train": rows[held_out:]}
        for part, some in files.items():
            Path(name, f"{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))
        data = {part: f"{name}/{part}.jsonl" for part in files}
        shardwise("train", config | {"data": data, "output_dir": f"{name}/run", "save_steps": 0}, ranks=0)
        lines = map(json.loads, Path(name, "run/metrics.jsonl").read_text().splitlines())
        return [line for line in lines if "eval_loss" in line]


def trainer_accuracy(arguments: Config, rows: list[Config]) -> float:
    transformers.set_seed(42)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(BERT, num_labels=len(PACKAGES))
    encoded = [dict(tokenizer(row["text"]), label=row["label"]) for row in rows]
    held, trained = (datasets.Dataset.from_list(some) for some in (encoded[:HELD_OUT], encoded[HELD_OUT:]))
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
        settings = transformers.TrainingArguments(folder, **arguments, **quiet)
        trainer = transformers.Trainer(model, settings, train_dataset=trained, processing_class=tokenizer)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        result = trainer.predict(held)
    return float((result.predictions.argmax(1) == result.label_ids).mean())


def main() -> None:
    print(describe_machine())
    rows, draw = sentences(), random.Random(0)
    arguments = {"per_device_train_batch_size": 16, "learning_rate": 1e-4, "num_train_epochs": 2, "use_cpu": True}
    with printed_table(["task", "held-out accuracy", "compared with"]) as table:
        ours = evaluations({"task": "classification", "model_name_or_path": BERT} | arguments, rows, HELD_OUT)[-1]
        theirs = f"{trainer_accuracy(arguments, rows):.3f} under the Trainer"
        table.append(["BERT names a sentence's package, out of 4", f"{ours['eval_accuracy']:.3f}", theirs])

        pairs = []
        for row in rows[:128]:
            words = row["text"].split()
            answers = {"chosen": row["text"], "rejected": " ".join(words[:2] + draw.sample(words[2:], len(words) - 2))}
            pairs.append({"prompt": [{"role": "user", "content": f"What does {row['name']} do?"}]} | answers)
        config = {"task": "dpo", "model": {"from": SMOL}, "train_batch_size": 8, "learning_rate": 1e-5}
        last = evaluations(config, pairs, 48)[-1]
        name = "DPO makes SmolLM2 prefer a sentence to its shuffled words"
        table.append([name, f"{last['eval_rewards/accuracies']:.3f}", "0.5 by chance"])


if __name__ == "__main__":
    main()
