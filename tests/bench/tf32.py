#!/usr/bin/env python3
"""What `tf32` changes in the results of a CPU. It needs requirements.txt and Debian's fortunes.

The gradient is that of SmolLM2-135M on one row of text, read from the weights after a step of plain SGD. Its error is
the norm of its difference from PyTorch's gradient in fp32, over the norm of that.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from harness import CONFIGS, PROGRAM, Config, output_of, printed_table
from optimizers import quickstart
from safetensors.torch import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path("/usr/share/games/fortunes/literature.u8")
RATE = 1024  # so that the step dwarfs the rounding of the weights
PRECISIONS: dict[str, Config] = {"fp32": {}, "tf32": {"tf32": True}, "bf16": {"bf16": {"enabled": True}}}


def weights_after_step(ids: list[int], precision: Config) -> dict[str, torch.Tensor]:
    with tempfile.TemporaryDirectory() as name:
        Path(name, "row.jsonl").write_text(json.dumps({"input_ids": ids}))
        config = {
            "model": {"from": MODEL},
            "data": {"train": f"{name}/row.jsonl"},
            "optimizer": {"type": "SGD", "params": {"lr": RATE}},
            "gradient_clipping": 0,
            "train_batch_size": 1,
            "max_steps": 1,
            "save_steps": 0,
            "save_dtype": "fp32",
            "device": "cpu",
            "output_dir": f"{name}/run",
        }
        Path(name, "config.json").write_text(json.dumps(config | precision))
        output_of([PROGRAM, "train", Path(name, "config.json")])
        return {key: weight.clone() for key, weight in load_file(Path(name, "run/final/model.safetensors")).items()}


def gradients() -> None:
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text()[:10_000]).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with printed_table(["error of the gradient", *PRECISIONS]) as rows:
        for length in (128, 1024):
            ids = tokens[: length + 1]
            model.zero_grad()
            logits = model(torch.tensor([ids[:-1]])).logits[0]
            torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:])).backward()
            exact = torch.cat([weight.grad.flatten() for weight in model.parameters()])
            rows.append([f"{length} tokens"])
            for precision in PRECISIONS.values():
                after = weights_after_step(ids, precision)
                steps = [(weight.detach() - after[key]).flatten() for key, weight in model.named_parameters()]
                rows[-1].append(f"{(torch.cat(steps) / RATE - exact).norm() / exact.norm():.1e}")


def losses() -> None:
    optimizer = json.loads((CONFIGS / "quickstart.json").read_text())["optimizer"]
    with printed_table(["held-out loss", "fp32", "tf32", "difference"]) as rows:
        for seed in (42, 1):
            exact, rounded = (
                quickstart(optimizer, seed=seed, more={"bf16.enabled": False, "tf32": tf32}).loss
                for tf32 in (False, True)
            )
            cells = [f"{exact:.4f}", f"{rounded:.4f}", f"{rounded / exact - 1:+.2%}"]
            rows.append([f"the quickstart, seed {seed}", *cells])


if __name__ == "__main__":
    gradients()
    losses()
