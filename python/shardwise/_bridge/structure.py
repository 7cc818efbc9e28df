"""Finds, in one trial pass, the order in which a module runs its blocks and which parameters it reads meanwhile."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._bridge.parameters import (
    Slot,
    as_parameter,
    buffers_of,
    on_trial,
    refuse_write,
    storage_id,
    storage_users,
    tensors_in,
)
from shardwise._bridge.stand_ins import StandIns

SMALL = 1 << 20  # elements


@dataclass
class Stretch:
    """The time from the start of one block to the start of the next. It becomes a unit."""

    name: str
    block: str | None = None
    parameters: set[str] = field(default_factory=set)
    input_shape: tuple[int, ...] = ()  # of the block's first tensor argument


@dataclass
class Structure:
    stretches: list[Stretch] = field(default_factory=lambda: [Stretch("start")])
    after_blocks: set[str] = field(default_factory=set)  # the parameters that are read after the last block
    copied: set[str] = field(default_factory=set)  # Each pass copies these, mostly since views outlive their stretch.
    without_gradient: set[str] = field(default_factory=set)  # They are read, but the loss has no gradient for them.
    bypassed: set[str] = field(default_factory=set)  # modules whose weight is read although they are not called
    written_buffers: set[str] = field(default_factory=set)
    attributes: list[tuple[str, str]] = field(default_factory=list)  # where a pass leaves tensors on modules


def outermost(module: nn.Module, kind: type[nn.Module], prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, kind) and any(True for _ in module.parameters()):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from outermost(child, kind, f"{prefix}{name}.")


def usual_blocks(model: nn.Module) -> list[str]:
    """The members of the outermost ModuleLists, or without any those of the outermost Sequentials."""
    lists = list(outermost(model, nn.ModuleList)) or list(outermost(model, nn.Sequential))
    return [
        prefix + name
        for prefix, members in lists
        for name, member in members.named_children()
        if any(True for _ in member.parameters())
    ]


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """The module then calls wrapper(its forward, *args, **kwargs). Unlike a hook, that also covers module.forward()."""
    module.forward = functools.update_wrapper(functools.partial(wrapper, module.forward), module.forward)


def written_arguments(func: Any, args: Any, kwargs: Any) -> Iterator[Tensor]:
    if func._schema.is_mutable and func.overloadpacket is not torch.ops.aten.set_:
        for place, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                yield from tensors_in([args[place] if place < len(args) else kwargs.get(argument.name)])


def leaves_behind(outputs: Iterable[Tensor]) -> set[int]:
    """The identities of the tensors that a backward pass from `outputs` would give a gradient."""
    waiting = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


class Tracer:
    def __init__(self, model: nn.Module, slots: dict[str, Slot], blocks: list[str], stand_ins: StandIns) -> None:
        self.found = Structure()
        self.slots = slots
        self.weights = {
            name: as_parameter(stand_ins.weight(slot), name, slot.requires_grad) for name, slot in slots.items()
        }
        self.users = {name: storage_users(weight) for name, weight in self.weights.items()}
        self.names = {storage_id(weight): name for name, weight in self.weights.items()}
        self.buffers = {storage_id(m._buffers[key]): name for name, (m, key) in buffers_of(model).items()}
        self.read: set[str] = set()
        self.called: set[str] = set()
        self.block_parameters: set[str] | None = None  # of the block that is running
        for name, slot in slots.items():
            slot.put(self.weights[name])
        for name, module in model.named_modules():
            if module._parameters.get("weight") is not None:
                wrap_forward(module, functools.partial(self.run_layer, name))
        for name in blocks:
            block = model.get_submodule(name)
            own = {self.names.get(storage_id(weight)) for weight in block.parameters()}
            wrap_forward(block, functools.partial(self.run_block, name, {one for one in own if one}))
        stand_ins.observe = self.observe

    def run_layer(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.called.add(name)
        return forward(*args, **kwargs)

    def run_block(self, name: str, own: set[str], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.block_parameters is not None:  # A block within a block belongs to the outer one.
            return forward(*args, **kwargs)
        self.found.stretches[-1].parameters |= self.found.after_blocks
        self.end_stretch()
        first = tensors_in([*args, *kwargs.values()])[:1]
        self.found.stretches.append(Stretch(name, name, set(own), tuple(first[0].shape) if first else ()))
        self.found.after_blocks, self.block_parameters = set(), own
        try:
            return forward(*args, **kwargs)
        finally:
            self.block_parameters = None
            self.end_stretch()

    def end_stretch(self) -> None:
        candidates = self.found.stretches[-1].parameters
        self.found.copied |= {name for name in candidates if storage_users(self.weights[name]) > self.users[name]}

    def observe(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        for storage in map(storage_id, written_arguments(func, args, kwargs)):
            if storage in self.names:
                # Gemma 3n clips small weights, which almost never changes them. Each pass checks that on a copy.
                if self.slots[self.names[storage]].elements > SMALL:
                    refuse_write(self.names[storage])
                self.found.copied.add(self.names[storage])
            if storage in self.buffers:
                self.found.written_buffers.add(self.buffers[storage])
        for storage in map(storage_id, tensors_in((args, kwargs))):
            if storage in self.names:
                self.note_read(self.names[storage])

    def note_read(self, name: str) -> None:
        self.read.add(name)
        stretches = self.found.stretches
        if self.block_parameters is None:
            self.found.after_blocks.add(name)
            return
        stretches[-1].parameters.add(name)
        if name not in self.block_parameters and self.slots[name].elements <= SMALL:
            # The model may have looked it up before the block, or before all blocks, and passed it as an argument.
            self.found.copied.add(name)
            stretches[0].parameters.add(name)
            stretches[-2].parameters.add(name)


def trace(
    model: nn.Module, slots: dict[str, Slot], blocks: list[str], run: Callable[[], list[Tensor]], stand_ins: StandIns
) -> Structure:
    """`run` makes one forward pass, and returns the tensors that a backward pass would start from."""
    with on_trial(model):
        tracer = Tracer(model, slots, blocks, stand_ins)
        before = {name: dict(vars(module)) for name, module in model.named_modules()}
        with stand_ins, torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None):
            reached = leaves_behind(run())
        found = tracer.found
        found.attributes = [
            (name, key)
            for name, module in model.named_modules()
            for key, value in vars(module).items()
            if value is not before[name].get(key) and tensors_in([value])
        ]
    found.without_gradient = {
        name for name in tracer.read if slots[name].requires_grad and id(tracer.weights[name]) not in reached
    }
    found.bypassed = {name.removesuffix(".weight") for name in tracer.read} - tracer.called
    return found
