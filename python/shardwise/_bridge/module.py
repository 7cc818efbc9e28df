"""The library's BridgedModule, which models/bridge/bridge.h declares. Descriptions cross over as JSON."""

import contextlib
import ctypes
import dataclasses
import functools
import json
import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _core
from shardwise._bridge import footprint
from shardwise._bridge.call import Call, Task
from shardwise._bridge.chain import Chain
from shardwise._bridge.parameters import Slot, buffers_of
from shardwise._bridge.structure import Stretch, Structure
from shardwise._bridge.variant import HEAD, Tuning, Variant, is_conv1d, make_variant
from shardwise._bridge.weights import SCORE, Weights
from shardwise._errors import InputError

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LIBC = ctypes.CDLL(None)
Span = tuple[int, int]  # an address and a number of bytes


@dataclasses.dataclass
class Head:
    """The logits are cap * tanh(scale * states @ table.T / cap), or without a cap just the product."""

    table: str
    scale: float
    cap: float


def floats_at(span: Span) -> Tensor:
    return _core.view(*span, None).view(torch.float32)


def release_heap_holes(call: Call, units: int) -> None:
    """A forward pass frees tensors between those that it keeps. glibc cannot reuse such holes for aligned tensors of
    the same size, so they would add a third to the plan's memory. Backward touches them again, but it also frees what
    was kept, so there it is enough to release them after 1, 2, 4, 8 and so on units. Each release costs page faults."""
    if call.phase == "forward" or (call.phase == "backward" and (units - call.unit).bit_count() == 1):
        LIBC.malloc_trim(0)


def units_of(structure: Structure, has_own_head: bool) -> list[Stretch]:
    """What follows the last block becomes a unit of its own if it computes the loss."""
    *units, last = structure.stretches
    if has_own_head:
        return [*units, last, Stretch("end", None, structure.after_blocks)]
    return [*units, dataclasses.replace(last, parameters=last.parameters | structure.after_blocks)]


class Module:
    """A subclass traces its model, and says how to get an instance of it that a run can train."""

    buffers_may_change = False

    def __init__(
        self, model: nn.Module, slots: dict[str, Slot], structure: Structure, tokens: int, task: Task, head: Head | None
    ) -> None:
        """`tokens` are those of the trial that has found the `structure`."""
        self.model, self.slots, self.structure, self.task, self.head = model, slots, structure, task, head
        self.units = units_of(structure, head is None)
        self.widths = [
            math.ceil(math.prod(unit.input_shape) / tokens) if unit.input_shape else 0 for unit in self.units[1:]
        ]
        self.widths.append(slots[head.table].shape[1] if head else 0)
        used = set().union(*(unit.parameters for unit in self.units), [head.table] if head else [])
        self.sharded = [name for name in slots if name in used]
        self.weights = Weights(model, slots, self.sharded, self.buffers_may_change)
        self.variants: dict[tuple[str, str], Variant] = {}
        self.chain: Chain | None = None
        self.device, self.threads, self.stream = torch.device("cpu"), 1, 0

    def instance(self, dtype: torch.dtype) -> nn.Module:
        raise NotImplementedError

    def facts(self) -> dict[str, Any]:
        """The members of the outline that depend on the task: task, terms, config, libraries, vocabulary, context and
        end_token. A language model adds the names of its `embedding` and its `output_table`."""
        raise NotImplementedError

    def may_adapt(self, layer: str) -> bool:
        return layer not in self.structure.bypassed

    def outline(self) -> str:
        facts = self.facts()
        embedding, table = facts.pop("embedding", None), facts.pop("output_table", None)
        # The library takes the first parameter for the embedding, and the last unit's last for the output table.
        # A built-in head for scores declares its own parameter again, so that comes last.
        names = sorted(self.sharded, key=lambda name: (name != embedding, name == SCORE))
        numbers = {name: number for number, name in enumerate(names)}
        ties_head = embedding is not None and HEAD in self.slots[embedding].sites and embedding != HEAD
        parameters = [
            {
                "name": name,
                "shape": self.slots[name].shape or [1],
                "frozen": not self.slots[name].requires_grad or name in self.structure.without_gradient,
                "is_table": name in (embedding, table) or isinstance(self.slots[name].sites[name][0], nn.Embedding),
            }
            for name in names
        ]
        units = [
            {
                "name": unit.name,
                "parameters": [numbers[n] for n in sorted(unit.parameters, key=lambda n: (n == table, numbers[n]))],
                "output_width": width,
                "is_block": unit.block is not None,
            }
            for unit, width in zip(self.units, self.widths, strict=True)
        ]
        shared = [name for name in names if len(self.slots[name].sites) > 1 and not (ties_head and name == embedding)]
        outline = {
            "name": type(self.model).__name__,
            "parameters": parameters,
            "units": units,
            "projections": [one | {"weight": numbers[one["weight"]]} for one in self.projections()],
            "head": self.head and dataclasses.asdict(self.head) | {"table": numbers[self.head.table]},
            "ties_head": ties_head,
            "other_tied": shared,
        }
        return json.dumps(outline | facts)

    def projections(self) -> Iterator[dict[str, Any]]:
        """The linear layers and the fused experts within the blocks, which can take adapters and be held in NF4."""
        blocks = tuple(f"{unit.block}." for unit in self.units if unit.block)
        for name in self.sharded:
            slot = self.slots[name]
            (module, attribute), layer = slot.sites[name], name.rpartition(".")[0]
            if len(slot.sites) > 1 or not name.startswith(blocks):
                continue
            has_experts = "expert" in name or (getattr(module, "num_experts", None),) == slot.shape[:1]
            found = {"weight": name, "conv1d": is_conv1d(module), "experts": 0, "inputs_first": False}
            if attribute == "weight" and (type(module) is nn.Linear or is_conv1d(module)) and self.may_adapt(layer):
                inputs, outputs = slot.shape if is_conv1d(module) else slot.shape[::-1]
                yield found | {"name": layer, "inputs": inputs, "outputs": outputs}
            elif len(slot.shape) == 3 and min(slot.shape) > 1 and has_experts:
                inputs_first = bool(getattr(module, "is_transposed", False))
                inputs, outputs = slot.shape[1:] if inputs_first else slot.shape[:0:-1]
                sizes = {"inputs": inputs, "outputs": outputs, "experts": slot.shape[0], "inputs_first": inputs_first}
                yield found | {"name": name} | sizes

    def variant(self, tuning: str, type_name: str) -> Variant:
        if (tuning, type_name) not in self.variants:
            dtype = TYPES[type_name]
            self.variants[tuning, type_name] = make_variant(
                self.instance(dtype), dtype, self.structure, self.units, self.head is None, Tuning(**json.loads(tuning))
            )
        return self.variants[tuning, type_name]

    def footprints(self, tuning: str, type_name: str, row_length: int, recomputes: bool) -> str:
        found = footprint.measure(self.variant(tuning, type_name), self.task, self.widths, row_length, recomputes)
        return json.dumps([dataclasses.asdict(one) for one in found])

    def configure(self, gpu: int | None, threads: int, reproducible: bool, tf32: bool) -> None:
        # PyTorch's sums depend on its threads, and those on the number of ranks.
        self.threads = 1 if reproducible else threads
        torch.set_num_threads(self.threads)
        if gpu is None:
            return
        if not torch.cuda.is_available():
            raise InputError(
                f"this run is on a GPU, but PyTorch {torch.__version__} cannot use one. Install a build of it for this"
                " driver's CUDA, or set device to cpu."
            )
        self.device = torch.device("cuda", gpu)
        torch.cuda.set_device(self.device)
        torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = (
            "tf32" if tf32 else "ieee"
        )
        if reproducible:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)

    def on_stream(self) -> contextlib.AbstractContextManager[Any]:
        if self.device.type != "cuda":
            return contextlib.nullcontext()
        torch.cuda.set_device(self.device)
        context: contextlib.AbstractContextManager[Any] = torch.cuda.stream(
            torch.cuda.ExternalStream(self.stream, self.device)
        )
        return context

    def thread_context(self) -> contextlib.AbstractContextManager[Any]:
        torch.set_num_threads(self.threads)
        return self.on_stream()

    def start_chain(self, variant: Variant) -> Chain:
        saved = buffers_of(self.model, saved_only=True)
        for name, (module, key) in buffers_of(variant.model).items():
            source = saved[name][0]._buffers[key] if name in saved else module._buffers[key]
            module._buffers[key] = source.to(self.device, module._buffers[key].dtype)
        self.weights.held = {}
        return Chain(variant, self.task, self.device, self.thread_context, self.buffers_may_change)

    def run(self, tuning: str, type_name: str, arguments: dict[str, Any]) -> None:
        call = Call(functools.partial(view_of, self.device.index), **arguments)
        self.stream = call.stream
        with self.on_stream():
            self.chain = self.chain or self.start_chain(self.variant(tuning, type_name))
            self.chain.run(call)
        if self.device.type == "cpu":
            release_heap_holes(call, len(self.units))

    def open(self, stored: str) -> None:
        self.weights.open(json.loads(stored))

    def stored_form(self) -> str:
        return json.dumps(self.weights.stored_form())

    def read(self, name: str, seed: int, first: int, span: Span) -> None:
        values = floats_at(span)
        values.copy_(self.weights.value(name, seed)[first : first + len(values)])

    def bytes_of(self, name: str, seed: int) -> bytes:
        return self.weights.bytes_of(name, seed)

    def convert_for_files(self, parameters: dict[str, Span]) -> list[tuple[str, Tensor]]:
        own = {name: floats_at(span).view(self.slots[name].shape) for name, span in parameters.items()}
        return [(name, tensor.contiguous()) for name, tensor in self.weights.files().reverted(own).items()]


def view_of(gpu: int | None, span: Span) -> Tensor:
    return _core.view(*span, gpu)
