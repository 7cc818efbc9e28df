"""Measures each unit's memory and FLOPs, by taking one micro-batch through the chain with stand-ins for the weights."""

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.utils.flop_counter import flop_registry

from shardwise._bridge.call import Call, Task
from shardwise._bridge.chain import Chain
from shardwise._bridge.parameters import on_trial, storage_id, tensors_in
from shardwise._bridge.stand_ins import Fakes, StandIns, Windows, with_fakes_or_windows
from shardwise._bridge.variant import Variant

REAL_TRIAL_TOKENS = 128  # A trial with real weights computes, so it takes shorter rows.
QUICKER_THAN_FAKES = 1 << 27  # parameters x tokens


@dataclass
class Footprint:
    """Bytes are [fixed, for each token]. The FLOPs of a token are [fixed, for each token of its row]."""

    saved: list[float] = field(default_factory=lambda: [0, 0])
    forward_scratch: list[float] = field(default_factory=lambda: [0, 0])
    backward_scratch: list[float] = field(default_factory=lambda: [0, 0])
    forward_flops: list[float] = field(default_factory=lambda: [0, 0])
    backward_flops: list[float] = field(default_factory=lambda: [0, 0])


def sizes_of(shape: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(size for size in shape if size != 1))


def attention_flops(func: Any, args: Any, kwargs: Any) -> float:
    """As for the built-in families, causal attention counts as half, and backward as twice the forward pass."""
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    query, value = given["query"], given["value"]
    flops = 2 * math.prod(query.shape[:-1]) * value.shape[-2] * (query.shape[-1] + value.shape[-1])
    return float(flops * (0.5 if given.get("is_causal") else 1) * (2 if "backward" in func.name() else 1))


class Meter:
    """Each list has two entries. For bytes, the first counts tensors of a weight's shape, and the second all others."""

    def __init__(self, weight_shapes: set[tuple[int, ...]]) -> None:
        self.weight_shapes = weight_shapes
        self.live, self.peak, self.flops = [0, 0], [0, 0], [0.0, 0.0]
        self.storages: set[int | None] = {None}

    def observe(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not (outputs := tensors_in([result])):
            return
        inputs = tensors_in((args, kwargs))
        given = set(map(storage_id, inputs))
        for tensor in outputs:
            if (storage := storage_id(tensor)) not in self.storages and storage not in given:
                kind, size = int(sizes_of(tensor.shape) not in self.weight_shapes), tensor.untyped_storage().nbytes()
                self.storages.add(storage)
                self.live[kind] += size
                self.peak[kind] = max(self.peak[kind], self.live[kind])
                weakref.finalize(tensor.untyped_storage(), self.free, storage, kind, size)
        if "scaled_dot_product" in func.name():
            self.flops[1] += attention_flops(func, args, kwargs)
        elif func is torch.ops.aten._grouped_mm.default:
            self.flops[0] += 2 * inputs[0].numel() * inputs[1].shape[-1]
        elif formula := flop_registry.get(func.overloadpacket):
            self.flops[0] += formula(*args, **kwargs, out_val=result)

    def free(self, storage: int | None, kind: int, size: int) -> None:
        self.storages.discard(storage)
        self.live[kind] -= size


class Trial:
    def __init__(self, variant: Variant, task: Task, widths: list[int], row_length: int, stand_ins: StandIns) -> None:
        shapes = {sizes_of(slot.shape) for slot in variant.slots.values()}
        row_length = row_length if isinstance(stand_ins, Fakes) else min(row_length, REAL_TRIAL_TOKENS)
        # The meter tells tensors by their shape.
        while row_length > 1 and any(row_length in shape for shape in shapes):
            row_length -= 1
        self.variant, self.meter = variant, Meter(shapes)
        self.inputs, self.offsets = task.trial_batch(row_length)
        self.weights = {name: stand_ins.weight(slot) for name, slot in variant.slots.items()}
        self.outputs = [
            stand_ins.zeros(self.offsets[-1], width, dtype=variant.dtype) if width else None for width in widths
        ]
        self.sums = [stand_ins.zeros(1, dtype=torch.float32) for _ in range(3)]
        self.chain = Chain(variant, task, torch.device("cpu"), lambda: stand_ins, buffers_may_change=True)
        stand_ins.observe = self.meter.observe

    def run_pass(self, unit: int, phase: Literal["forward", "backward"], recomputes: bool) -> list[list[float]]:
        """Returns the bytes that the pass has kept, those that it has held at most, and its FLOPs."""
        meter, tokens = self.meter, self.offsets[-1]
        before, meter.peak, meter.flops = list(meter.live), list(meter.live), [0.0, 0.0]
        call = Call(
            view=lambda tensor: tensor.view(-1).view(torch.uint8),
            unit=unit,
            phase=phase,
            recomputes=recomputes,
            weights=self.weights,
            gradients={},
            inputs=self.inputs,
            input=self.outputs[unit - 1],
            output=self.outputs[unit],
            output_gradient=self.outputs[unit],
            sums=self.sums,
            term_gradients=[1.0] * len(self.sums),
            row_offsets=self.offsets,
            sample_rows=range(len(self.offsets)),
            samples=range(len(self.offsets) - 1),
            most_tokens=tokens,
        )
        self.chain.run(call)
        kept, most = (
            [max(0, now[0] - before[0]), max(0, now[1] - before[1]) / tokens] for now in (meter.live, meter.peak)
        )
        return [kept, most, [meter.flops[0] / tokens, meter.flops[1] / tokens / self.offsets[1]]]

    def measure(self, recomputes: bool) -> list[Footprint]:
        chain, found = self.chain, [Footprint() for _ in self.variant.units]
        for unit in range(len(found) - self.variant.has_own_head):
            one = found[unit]
            one.saved, most, one.forward_flops = self.run_pass(unit, "forward", recomputes)
            one.forward_scratch = [peak - kept for peak, kept in zip(most, one.saved, strict=True)]
        for unit in reversed(range(chain.first_trained_unit, len(found))):
            _, found[unit].backward_scratch, found[unit].backward_flops = self.run_pass(unit, "backward", recomputes)
        if self.variant.has_own_head:  # Its one pass has run both directions.
            head = found[-1]
            head.forward_scratch, head.forward_flops = head.backward_scratch, [part / 3 for part in head.backward_flops]
            head.backward_flops = [2 * part for part in head.forward_flops]
        return found


def measure(variant: Variant, task: Task, widths: list[int], row_length: int, recomputes: bool) -> list[Footprint]:
    def trial(stand_ins: StandIns) -> list[Footprint]:
        with on_trial(variant.model):
            return Trial(variant, task, widths, row_length, stand_ins).measure(recomputes)

    elements = sum(slot.elements for slot in variant.slots.values())
    if row_length <= REAL_TRIAL_TOKENS and elements * task.trial_batch(row_length)[1][-1] <= QUICKER_THAN_FAKES:
        return trial(Windows(variant.slots.values(), variant.dtype))
    return with_fakes_or_windows(trial, variant.slots.values(), variant.dtype)
