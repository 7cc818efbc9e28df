#!/usr/bin/env python3
"""Trains every causal language model type of the installed transformers at a tiny size, and compares it with PyTorch.

    shardwise run --ranks 2 tests/python/bridge/model_types.py [TYPE...]

Each run is at stage 3, with offload, waves and two recomputed blocks, on rows of unequal length. It must match plain
PyTorch in its losses, its gradient norms and the weights that transformers loads from final/, which must also have the
source's tensors. The exit status is 1 if a run ends well with another result. With TYPEs, it is 1 unless all agree.
"""

import argparse
import json
import logging
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import huggingface_hub
import torch
import transformers
from safetensors import safe_open
from tiny_models import LIMITS, differences, run_config, state_of, tiny_model, train_plainly, unequal_rows
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import shardwise
from shardwise._engine import gather


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def last_line(error):
    return [line.strip() for line in str(error).splitlines() or [repr(error)] if line.strip()][-1][:200]


def prepare(model_type, folder):
    """Saves a tiny model, and returns what PyTorch makes of it. Returns why not, if that fails."""
    try:
        tiny_model(model_type).save_pretrained(folder / "source")
        model = load(folder / "source")
        start = state_of(model)
        return start, train_plainly(model, unequal_rows()), state_of(model)
    except Exception as error:
        return f"{type(error).__name__}: {last_line(error)}"


def tensor_shapes(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def compare(folder, start, figures, weights):
    final = folder / "run/final"
    found = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    try:
        errors = differences(found, figures, state_of(load(final)), weights, start)
    except Exception:
        return "WRONG", last_line(traceback.format_exc())
    text = ", ".join(f"{key} {error:.0e}" for key, error in errors.items())
    if tensor_shapes(final) != tensor_shapes(folder / "source"):
        return "WRONG", "final/ has other tensors than its source"
    return ("agrees" if all(errors[key] <= limit for key, limit in LIMITS.items()) else "WRONG"), text


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--verbose", action="store_true", help="prints each refusal whole")
    arguments = parser.parse_args()
    types = arguments.types or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # Some types look for kernels on the hub.
    warnings.simplefilter("ignore")
    logging.getLogger("kernels").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    scratch = tempfile.TemporaryDirectory()
    names = gather(scratch.name)
    root, rank, ranks = Path(names[0]), names.index(scratch.name), len(names)

    outcomes = Counter()
    for first in range(0, len(types), ranks):  # Each rank does PyTorch's part for one type, and all train each type.
        turn = types[first : first + ranks]
        own = turn[rank] if rank < len(turn) else None
        expected = prepare(own, root / own) if own else None
        results = {}
        for name, obstacle in zip(turn, gather(expected if isinstance(expected, str) else ""), strict=False):
            try:
                if obstacle:
                    results[name] = "not built", obstacle
                    continue
                config = run_config(root / name / "source", root / name / "run", device=arguments.device)
                shardwise.train(config, train_dataset=unequal_rows(), quiet=True)
            except shardwise.Error as error:
                outcome = "refused" if isinstance(error, shardwise.InputError) else "failed"
                results[name] = outcome, str(error) if arguments.verbose else last_line(error)
        result = own and (results.get(own) or compare(root / own, *expected))
        for name, (outcome, text) in zip(turn, filter(None, gather(result)), strict=True):
            outcomes[outcome] += 1
            if rank == 0:
                print(f"{name:28} {outcome:10} {text}", flush=True)
    if rank == 0:
        print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()), flush=True)
    gather(None)
    sys.exit(1 if outcomes["WRONG"] or (arguments.types and outcomes["agrees"] < len(types)) else 0)


if __name__ == "__main__":
    main()
