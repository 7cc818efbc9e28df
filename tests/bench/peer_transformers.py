"""Trains transformers' own code for a model on random tokens, in one process, until it is ended."""

import argparse
import itertools
import json

import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=json.loads, help="the keys of its config.json")
    parser.add_argument("rows", type=int)
    parser.add_argument("length", type=int)
    parser.add_argument("--experts", help="transformers' experts_implementation")
    parser.add_argument("--compiled", action="store_true", help="compiles each block and the loss")
    arguments = parser.parse_args()
    config = transformers.AutoConfig.for_model(**arguments.model)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=arguments.experts).train()
    if arguments.compiled:
        model.loss_function = torch.compile(model.loss_function)
        for block in model.model.layers:
            block.compile()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    print("ready", flush=True)
    for step in itertools.count(1):
        ids = torch.randint(config.vocab_size, (arguments.rows, arguments.length + 1))
        targets = ids[:, 1:].contiguous()
        model(input_ids=ids[:, :-1], labels=targets, shift_labels=targets, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}", flush=True)


if __name__ == "__main__":
    main()
