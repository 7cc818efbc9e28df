"""Fine-tunes a model in transformers until it is ended, in full or with PEFT's LoRA, on rows of input_ids and labels.

It has its best case: each row goes alone, so nothing is padded, a prompt gets no logits, and AdamW is fused.
"""

import argparse
import itertools
import json
from pathlib import Path

import peft
import torch
import transformers

NO_TARGET = -100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("rows", type=Path, help="one batch, which every step repeats")
    parser.add_argument("precision", choices=["fp32", "bf16"])
    parser.add_argument("rank", type=int, help="of LoRA, or 0")
    arguments = parser.parse_args()

    # Under autocast, trained weights are kept in fp32 as in shardwise. Frozen ones need no such copy.
    bf16 = arguments.precision == "bf16"
    dtype = torch.bfloat16 if bf16 and arguments.rank else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).train()
    if arguments.rank:
        adapters = peft.LoraConfig(r=arguments.rank, lora_alpha=2 * arguments.rank, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-5, fused=True)

    rows = [json.loads(line) for line in arguments.rows.read_text().splitlines()]
    batch = [(torch.tensor(row["input_ids"][:-1]), torch.tensor(row["labels"][1:])) for row in rows]
    target_count = sum(int((targets != NO_TARGET).sum()) for _, targets in batch)
    print("ready", flush=True)
    for step in itertools.count(1):
        for ids, targets in batch:
            places = torch.where(targets != NO_TARGET)[0]
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                logits = model(ids[None], use_cache=False, logits_to_keep=places).logits[0]
            loss = torch.nn.functional.cross_entropy(logits.float(), targets[places], reduction="sum")
            (loss / target_count).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}", flush=True)


if __name__ == "__main__":
    main()
