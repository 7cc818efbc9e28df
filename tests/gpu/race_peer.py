"""The race's peer: a transformers model, trained the fastest way that PyTorch offers within a minute of compiling.

Blocks and loss are compiled, and attention takes whichever fused kernel is fastest at the shape. The model is 16-bit
with fp32 master weights and fused AdamW, as in shardwise. The vocabulary is padded to 64, only tokens with a target get
logits, and rows of unequal length are padded for attention alone.
"""

import contextlib
import itertools
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


def seconds_of(work: Callable[[], object], warm_up: int, repeats: int, device: str) -> float:
    def after(count: int) -> float:
        for _ in range(count):
            work()
        getattr(torch, device).synchronize()
        return time.perf_counter()

    start = after(warm_up)
    return (after(repeats) - start) / repeats


class Attention:
    """Causal attention within each row. Rows of unequal length lie end to end, as one."""

    def __init__(self, lengths: list[int], device: str) -> None:
        self.rows, self.longest = len(lengths), max(lengths)
        self.ragged = min(lengths) < self.longest
        self.repeats_keys = False
        present = (torch.arange(self.longest) < torch.tensor(lengths)[:, None]).flatten().to(device)
        self.places = present.nonzero().flatten()  # of each token, among the padded ones
        self.sources = (present.cumsum(0) - 1) * present  # padding repeats token 0; no real token attends to it

    def __call__(
        self, _module: object, q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, None]:
        """In transformers' order: [rows, heads, tokens, size] in, and [rows, tokens, heads, size] out."""
        if self.ragged:
            q, k, v = (
                x[0].transpose(0, 1)[self.sources].unflatten(0, (self.rows, -1)).transpose(1, 2) for x in (q, k, v)
            )
        if self.repeats_keys:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        shares_keys = k.shape[1] < q.shape[1]
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=shares_keys).transpose(1, 2)
        return (out.flatten(0, 1)[self.places][None] if self.ragged else out), None

    def choose_backend(self, q: Tensor, k: Tensor, v: Tensor) -> SDPBackend:
        """Times forward and backward with each, and with the keys repeated for a kernel that cannot share them."""
        times = {}
        for choice in itertools.product(BACKENDS, (False, True)):
            backend, self.repeats_keys = choice
            # A kernel that does not take the shape warns, and then raises.
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError), sdpa_kernel(backend):
                times[choice] = seconds_of(lambda: self(None, q, k, v)[0].sum().backward(), 2, 5, q.device.type)
        backend, self.repeats_keys = min(times, key=times.__getitem__)
        return backend


def loss_of(states: Tensor, table: Tensor, picked: Tensor | None, targets: Tensor) -> Tensor:
    states = states.flatten(0, 1)
    return functional.cross_entropy(
        functional.linear(states if picked is None else states[picked], table).float(), targets
    )


class Peer:
    def __init__(self, folder: Path, rows: list[dict[str, list[int]]], config: dict[str, Any], device: str) -> None:
        self.device = device
        dtype = torch.bfloat16 if config["bf16"]["enabled"] else torch.float16
        self.loss_scale = 1 if config["bf16"]["enabled"] else 2 ** config["fp16"]["initial_scale_power"]
        lengths = [len(row["input_ids"]) - 1 for row in rows]
        attention = Attention(lengths, device)
        shape = (1 if attention.ragged else len(rows), -1)
        self.ids = torch.tensor([id for row in rows for id in row["input_ids"][:-1]], device=device).view(shape)
        self.positions = torch.cat([torch.arange(length) for length in lengths]).to(device).view(shape)[:1]
        targets = torch.tensor([label for row in rows for label in row["labels"][1:]], device=device)
        self.picked = (targets >= 0).nonzero().flatten() if (targets < 0).any() else None
        self.targets = targets[targets >= 0]

        transformers.logging.disable_progress_bar()
        transformers.AttentionInterface.register("race", attention)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="race")
        model.to(device).train().resize_token_embeddings(pad_to_multiple_of=64, mean_resizing=False)
        self.body, self.table = model.base_model, model.get_output_embeddings().weight
        for block in next(module for module in self.body.children() if isinstance(module, nn.ModuleList)):
            block.compile(dynamic=False)
        self.loss_of = torch.compile(loss_of, dynamic=False)

        heads = model.config.num_attention_heads
        key_heads = getattr(model.config, "num_key_value_heads", heads)
        size = model.config.hidden_size // heads
        samples = [
            torch.randn(*self.ids.shape, n, size, dtype=dtype, device=device) for n in (heads, key_heads, key_heads)
        ]
        self.backend = attention.choose_backend(*(x.transpose(1, 2).requires_grad_() for x in samples))
        self.description = f"PyTorch {torch.__version__}, compiled, with {self.backend.name.lower()}"

        self.weights = list(model.parameters())
        self.masters = [weight.detach().float() for weight in self.weights]
        for master in self.masters:
            master.grad = torch.empty_like(master)
        settings = config["optimizer"]["params"]
        self.optimizer = torch.optim.AdamW(
            self.masters, settings["lr"], weight_decay=settings["weight_decay"], fused=True
        )

    def step(self) -> Tensor:
        """Returns the loss before it."""
        with sdpa_kernel(self.backend):
            states = self.body(input_ids=self.ids, position_ids=self.positions, use_cache=False).last_hidden_state
            loss = self.loss_of(states, self.table, self.picked, self.targets)
            (loss * self.loss_scale).backward()
        with torch.no_grad():
            gradients = [master.grad for master in self.masters]
            torch._foreach_copy_(gradients, [weight.grad for weight in self.weights])
            # The fused kernel divides by this as it goes, which undoes the loss scale and clips to a norm of 1.
            self.optimizer.grad_scale = nn.utils.get_total_norm(gradients).clamp(min=self.loss_scale)
            self.optimizer.step()
            torch._foreach_copy_(self.weights, self.masters)
        self.body.zero_grad()
        self.table.grad = None
        return loss.detach()

    def seconds_a_step(self, warm_up: int, steps: int) -> float:
        return seconds_of(self.step, warm_up, steps, self.device)
