"""One rank of GPT-2 124M under PyTorch's FSDP2 or DDP, doing the work of harness.GPT2. torchrun starts it.

Rank 0 prints a JSON line with the median speed and the largest rank's peak RSS.
"""

import argparse
import contextlib
import json
import os
import resource
import statistics
import time
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional

BLOCKS, WIDTH, HEADS, VOCABULARY, LENGTH, ACCUMULATION = 12, 768, 12, 50257, 1024, 2


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, states: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.to_qkv(states).chunk(3, -1))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        states = states + self.project(mixed.transpose(1, 2).flatten(2))
        return states + self.mlp(states)


class Gpt2(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(VOCABULARY, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, WIDTH))
        self.layers = nn.Sequential(*(Block() for _ in range(BLOCKS)), nn.LayerNorm(WIDTH))

    def forward(self, window: Tensor) -> Tensor:
        states = self.layers(functional.embedding(window[None, :-1], self.table) + self.positions)
        return functional.cross_entropy(functional.linear(states[0], self.table).float(), window[1:])


def parallelise(model: Gpt2, peer: str, bf16: bool) -> Any:  # noqa: ANN401
    if peer == "DDP":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if bf16 else None, reduce_dtype=torch.float32)
    for block in model.layers[:BLOCKS]:
        fully_shard(block, mesh=mesh, mp_policy=precision)
    return fully_shard(model, mesh=mesh, mp_policy=precision)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["FSDP2", "DDP"])
    parser.add_argument("precision", choices=["fp32", "bf16"])
    parser.add_argument("steps", type=int)
    arguments = parser.parse_args()
    ddp, bf16 = arguments.peer == "DDP", arguments.precision == "bf16"

    distributed.init_process_group("gloo")
    ranks = distributed.get_world_size()
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    torch.manual_seed(0)
    model = parallelise(Gpt2(), arguments.peer, bf16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    ends = []
    for _ in range(arguments.steps + 1):
        for remaining in reversed(range(ACCUMULATION)):
            with model.no_sync() if ddp and remaining else contextlib.nullcontext():
                with torch.autocast("cpu", torch.bfloat16, enabled=ddp and bf16):
                    loss = model(torch.randint(VOCABULARY, (LENGTH + 1,))) / ACCUMULATION
                loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        distributed.barrier()
        ends.append(time.perf_counter())

    peaks = [0] * ranks
    distributed.all_gather_object(peaks, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    if distributed.get_rank() == 0:
        seconds = statistics.median(ends[step + 1] - ends[step] for step in range(arguments.steps))
        print(json.dumps({"tokens_per_s": ranks * ACCUMULATION * LENGTH / seconds, "peak_rss_bytes": max(peaks)}))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
