"""One pass of the plan as Python sees it, and what a task makes of its micro-batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

Memory = Any  # What `Call.view` takes. The library gives an address and a number of bytes.


@dataclass
class Call:
    """python/bridge.cpp fills it in from the library's Pass. All memory is valid only during the call."""

    view: Callable[[Memory], Tensor]  # gives the bytes
    unit: int
    phase: Literal["evaluate", "forward", "backward"]
    recomputes: bool
    weights: dict[str, Memory]
    gradients: dict[str, Memory]  # in fp32
    inputs: dict[str, Memory]
    input: Memory  # what the unit before has left in its `output`
    output: Memory
    output_gradient: Memory
    sums: Sequence[Memory]  # by loss term, in the last unit
    term_gradients: Sequence[float]
    row_offsets: Sequence[int]
    sample_rows: Sequence[int]  # the first row of each sample
    samples: Sequence[int]
    noise_key: int = 0
    most_tokens: int = 0
    efficient_rows: int = 0
    stream: int = 0
    output_used: int = 0  # bytes

    def tensor(self, memory: Memory, dtype: torch.dtype) -> Tensor:
        return self.view(memory).view(dtype)


@dataclass
class Outputs:
    """What a forward pass ends with."""

    sums: dict[int, Tensor] = field(default_factory=dict)  # what it adds to each loss term, by the term's number
    states: Tensor | None = None  # for the built-in head: [tokens, width]
    tokens: Tensor | None = None  # the places of those tokens in the micro-batch


@dataclass
class Piece:
    """A part of a micro-batch that goes through the module in one call."""

    sample: int  # stands for the place of its first row in the run, and seeds its dropout
    run: Callable[[nn.Module], Outputs]


class Task(Protocol):
    def pieces(self, call: Call, device: torch.device) -> list[Piece]: ...

    def trial_batch(self, row_length: int) -> tuple[dict[str, Tensor], list[int]]:
        """The inputs and row offsets of a micro-batch, for measuring memory."""
