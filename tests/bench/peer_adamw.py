"""Usage: peer_adamw.py PyTorch|DeepSpeed. Repeats that peer's AdamW on one rank's shard until it is ended."""

import itertools
import sys

import torch
from contenders import SHARD_ELEMENTS


def main() -> None:
    weights = torch.nn.Parameter(torch.randn(SHARD_ELEMENTS))
    weights.grad = torch.randn(SHARD_ELEMENTS)
    if sys.argv[1] == "PyTorch":
        optimizer = torch.optim.AdamW([weights], lr=1e-4, fused=True)
    else:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        optimizer = DeepSpeedCPUAdam([weights], lr=1e-4, weight_decay=0.01)
    print("ready", flush=True)
    for number in itertools.count(1):
        optimizer.step()
        print(f"step {number}", flush=True)


if __name__ == "__main__":
    main()
