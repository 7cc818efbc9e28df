"""One rank of a peer that trains one of contenders.SHAPES until it is ended. mpirun starts it."""

import argparse
import contextlib
import itertools
import os
import resource
import time
from collections.abc import Callable
from typing import Any

import torch
from contenders import PEERS, SHAPES, Shape
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional


class Block(nn.Module):  # type: ignore[misc]
    """Projections of the same input are one product, as they are in shardwise."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gpt2 = shape.family == "gpt2"
        self.size = shape.width // shape.heads
        self.heads = [shape.heads, shape.key_heads, shape.key_heads]
        self.norm1, self.norm2 = norm_for(shape), norm_for(shape)
        self.to_qkv = nn.Linear(shape.width, sum(self.heads) * self.size, self.gpt2)
        self.project = nn.Linear(shape.width, shape.width, self.gpt2)
        self.expand = nn.Linear(shape.width, shape.inner_width * (1 if self.gpt2 else 2), self.gpt2)
        self.contract = nn.Linear(shape.inner_width, shape.width, self.gpt2)

    def forward(self, states: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        q, k, v = self.to_qkv(self.norm1(states)).unflatten(-1, (-1, self.size)).transpose(1, 2).split(self.heads, 1)
        if not self.gpt2:
            q, k = (x * cosines.to(x.dtype) + x.roll(self.size // 2, -1) * sines.to(x.dtype) for x in (q, k))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=not self.gpt2)
        states = states + self.project(mixed.transpose(1, 2).flatten(2))
        expanded = self.expand(self.norm2(states))
        if self.gpt2:
            return states + self.contract(functional.gelu(expanded, approximate="tanh"))
        gate, passed = expanded.chunk(2, -1)
        return states + self.contract(functional.silu(gate) * passed)


def norm_for(shape: Shape) -> nn.Module:
    return nn.LayerNorm(shape.width) if shape.family == "gpt2" else nn.RMSNorm(shape.width)


def loss_of(states: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(states, table).float(), targets)


class LanguageModel(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(shape.vocabulary, shape.width))
        self.positions = nn.Parameter(0.02 * torch.randn(shape.length, shape.width)) if shape.family == "gpt2" else None
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.blocks))
        self.norm = norm_for(shape)
        self.loss_of = loss_of
        half = shape.width // shape.heads // 2
        angles = torch.arange(shape.length)[:, None] * 10_000 ** (-torch.arange(half) / half)
        self.rope = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)

    def forward(self, window: Tensor) -> Tensor:
        states = functional.embedding(window[None, :-1], self.table)
        if self.positions is not None:
            states = states + self.positions
        for block in self.blocks:
            states = block(states, *self.rope)
        return self.loss_of(self.norm(states)[0], self.table, window[1:])


class OfTransformers(nn.Module):  # type: ignore[misc]
    """transformers' own code for a shape, with its own loss."""

    def __init__(self, shape: Shape) -> None:
        import transformers

        super().__init__()
        config = transformers.AutoConfig.for_model(**shape.config()["model"])
        self.model = transformers.AutoModelForCausalLM.from_config(config)

    @property
    def blocks(self) -> nn.ModuleList:
        return next(module for module in self.modules() if isinstance(module, nn.ModuleList))

    def forward(self, window: Tensor) -> Tensor:
        ids, targets = window[None, :-1], window[None, 1:]
        return self.model(input_ids=ids, labels=targets, shift_labels=targets, use_cache=False).loss


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


Step = Callable[[list[Tensor]], None]


def under_pytorch(model: Any, peer: str, bf16: bool) -> Step:  # noqa: ANN401
    ddp = peer == "DDP"
    if peer.endswith("compiled"):
        model.loss_of = torch.compile(loss_of)
        for block in model.blocks:
            block.compile()
    if ddp:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
        precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if bf16 else None, reduce_dtype=torch.float32)
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=precision)
    optimizer = adamw(model)

    def step(windows: list[Tensor]) -> None:
        for window in windows:
            with model.no_sync() if ddp and window is not windows[-1] else contextlib.nullcontext():
                with torch.autocast("cpu", torch.bfloat16, enabled=ddp and bf16):
                    loss = model(window) / len(windows)
                loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def under_deepspeed(model: nn.Module, stage: int, bf16: bool, accumulation: int) -> Step:
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": bf16},
        # The default bucket holds the whole model. This one holds its largest tensor.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 40_000_000},
        "zero_allow_untested_optimizer": True,
    }
    engine = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)[0]

    def step(windows: list[Tensor]) -> None:
        for window in windows:
            engine.backward(engine(window))
            engine.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("precision", choices=["fp32", "bf16"])
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("store", help="a new file, through which the ranks find each other")
    parser.add_argument("--transformers", action="store_true", help="takes transformers' code for the model")
    parser.add_argument("--accumulation", type=int, default=Shape.accumulation)
    parser.add_argument("--steps", type=int, help="ends after so many")
    arguments = parser.parse_args()
    shape, bf16 = SHAPES[arguments.model], arguments.precision == "bf16"

    rank, ranks = os.environ["OMPI_COMM_WORLD_RANK"], os.environ["OMPI_COMM_WORLD_SIZE"]
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_SIZE=ranks)
    distributed.init_process_group("gloo", f"file://{arguments.store}", rank=int(rank), world_size=int(ranks))
    torch.manual_seed(0)
    model = OfTransformers(shape) if arguments.transformers else LanguageModel(shape)
    if arguments.peer.startswith("DeepSpeed"):
        step = under_deepspeed(model, int(arguments.peer[-1]), bf16, arguments.accumulation)
    else:
        step = under_pytorch(model, arguments.peer, bf16)
    print("ready", flush=True)
    for number in itertools.islice(itertools.count(1), arguments.steps):
        start = time.perf_counter()
        step([torch.randint(shape.vocabulary, (shape.length + 1,)) for _ in range(arguments.accumulation)])
        if rank == "0":
            peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            print(f"step {number} {time.perf_counter() - start} s, {peak} bytes", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
