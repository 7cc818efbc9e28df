"""One forward and backward pass of the module, which pauses until the plan reaches each unit that it needs."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise._bridge.call import Outputs, Piece
from shardwise._bridge.coroutine import Coroutine
from shardwise._bridge.parameters import (
    Expired,
    Gathered,
    as_parameter,
    buffers_of,
    refuse_late_use,
    refuse_write,
    storage_id,
    storage_users,
)
from shardwise._errors import InputError

if TYPE_CHECKING:
    from shardwise._bridge.chain import Chain

SHARED_TENSOR = (
    "the model passes a tensor from one micro-batch to another, through a list or a global variable. Detach it, if it"
    " is from an earlier batch. Otherwise set accumulation_wave to 1, since the micro-batches of a wave take turns."
)


@dataclass
class SavedView:
    """In place of a tensor that autograd has saved, where the plan holds the values: a weight, or a block's input."""

    unit: int
    parameter: str | None
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


@dataclass
class BlockInput:
    storage: int | None
    version: int
    offset: int  # of its copy in the plan's buffer, in bytes


class Flight:
    def __init__(self, chain: "Chain", piece: Piece, trains: bool) -> None:
        self.chain, self.variant, self.piece, self.trains = chain, chain.variant, piece, trains
        self.coroutine = Coroutine(self.fly)
        self.awaited = 0  # the tick at which it goes on
        self.unit = 0  # that the forward pass has reached
        self.is_in_block = False
        self.is_in_backward = False
        self.block_input: BlockInput | None = None
        self.weight_names: dict[int | None, str] = {}  # by storage, during a pass
        self.attributes: dict[tuple[nn.Module, str], object] = {}
        self.early_gradients: list[tuple[int, str, Tensor]] = []

    def fly(self) -> None:
        chain = self.chain
        hooks = torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack)
        # On a GPU, autograd would otherwise run all backward passes on one thread of its own, which must not pause.
        with chain.thread_context(), torch.autograd.set_multithreading_enabled(False):
            if not any(unit.block for unit in self.variant.units):
                self.enter(chain.last_unit)
            with hooks, torch.set_grad_enabled(self.trains):
                outputs = self.piece.run(self.variant.model)
            self.enter(chain.last_unit)
            self.deliver(outputs)
            if self.trains:
                self.reach(chain.backward_tick(chain.last_unit))
                self.is_in_backward = True
                if roots := self.roots(outputs):
                    self.backward(roots)

    def backward(self, roots: list[tuple[Tensor, Tensor]]) -> None:
        try:
            torch.autograd.backward(*zip(*roots, strict=True))
        except RuntimeError as error:
            if "through the graph a second time" in str(error):
                raise InputError(SHARED_TENSOR) from error
            raise

    def check_turn(self) -> None:
        if self.chain.flight is not self:
            raise InputError(SHARED_TENSOR)

    def reach(self, tick: int) -> None:
        self.check_turn()
        if tick < self.chain.tick:
            raise InputError(
                f"the backward pass returns to {self.chain.unit_at(tick).name} after it has gone on to"
                f" {self.chain.unit_at(self.chain.tick).name}, so its weights are gone."
            )
        if tick > self.chain.tick:
            self.awaited = tick
            self.coroutine.pause()

    def enter(self, unit: int) -> None:
        self.reach(self.chain.forward_tick(unit, self.trains))
        self.unit = unit

    def seed(self, unit: int) -> None:
        """Random numbers follow from the sample and the unit, so waves and recomputation do not change them."""
        seed = hash((self.chain.call.noise_key, self.piece.sample, unit)) % 2**63
        for generator in self.chain.generators:
            generator.manual_seed(seed)

    def deliver(self, outputs: Outputs) -> None:
        call = self.chain.call
        for term, value in outputs.sums.items():
            call.tensor(call.sums[term], torch.float32).add_(value.detach())
        if (states := outputs.states) is not None:
            rows = call.tensor(call.output, self.variant.dtype).view(call.most_tokens, -1)
            rows.index_copy_(0, outputs.tokens, states.detach().to(rows.dtype))

    def roots(self, outputs: Outputs) -> list[tuple[Tensor, Tensor]]:
        """The tensors that the backward pass starts from, each with its gradient."""
        call = self.chain.call
        roots = [(value, torch.full_like(value, call.term_gradients[term])) for term, value in outputs.sums.items()]
        if (states := outputs.states) is not None:
            gradients = call.tensor(call.output_gradient, self.variant.dtype).view(-1, states.shape[1])
            roots.append((states, gradients[outputs.tokens].to(states.dtype)))
        return [root for root in roots if root[0].requires_grad]

    # The forward pass

    def run_layer(self, names: set[str], forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A layer outside the blocks may belong to a later unit, if the model has skipped blocks."""
        units = self.variant.units
        if not self.is_in_block:
            later = (unit for unit in range(self.unit, len(units)) if names & units[unit].parameters)
            self.enter(next(later, self.unit))
        return forward(*args, **kwargs)

    def run_block(self, name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.is_in_block:
            return forward(*args, **kwargs)
        chain, units = self.chain, self.variant.units
        unit = next((unit for unit in range(self.unit + 1, len(units)) if units[unit].block == name), None)
        if unit is None:
            latest = next(unit.block for unit in units[self.unit :: -1] if unit.block)
            raise InputError(
                f"the model runs {name} after {latest}, which it has not done in the trial at start-up."
                " Blocks may be skipped, but their order must be the same for every batch."
            )
        arguments = {**dict(enumerate(args)), **kwargs}
        key = next((key for key, value in arguments.items() if isinstance(value, Tensor)), None)
        has_backward = self.trains and unit >= chain.first_trained_unit
        self.enter(unit - 1)
        block_input = self.hand_to_plan(arguments[key]) if has_backward and key is not None else None
        self.enter(unit)
        self.is_in_block, self.block_input = True, block_input
        try:
            if has_backward and chain.call.recomputes:
                result = self.run_to_recompute(forward, arguments, key)
            else:
                result = forward(*args, **kwargs)
        finally:
            self.is_in_block, self.block_input = False, None
        if self.variant.has_own_head and unit + 1 == chain.last_unit:
            self.enter(chain.last_unit)
        return result

    def hand_to_plan(self, tensor: Tensor) -> BlockInput | None:
        """Copies a block's input into the plan's buffer, which can be offloaded. PyTorch keeps one that is larger."""
        call = self.chain.call
        if call.output is None or not tensor.is_contiguous() or tensor.untyped_storage().nbytes() != tensor.nbytes:
            return None
        offset = -(-call.output_used // 64) * 64
        room = call.view(call.output)[offset : offset + tensor.nbytes]
        if len(room) < tensor.nbytes:
            return None
        room.view(tensor.dtype).copy_(tensor.detach().view(-1))
        call.output_used = offset + tensor.nbytes
        return BlockInput(storage_id(tensor), tensor._version, offset)

    def run_to_recompute(self, forward: Callable[..., Any], arguments: dict[Any, Any], key: object) -> Any:
        unit, has_run = self.unit, False
        tensor = arguments.pop(key, None)  # Only checkpoint() may hold it, so that pack() decides where it is kept.

        def run_block(block_input: Tensor | None) -> Any:
            nonlocal has_run
            given = arguments if key is None else {**arguments, key: block_input}
            args = [given[place] for place in range(sum(isinstance(place, int) for place in given))]
            with self.recomputing(unit) if has_run else contextlib.nullcontext():
                has_run = True
                return forward(*args, **{name: value for name, value in given.items() if isinstance(name, str)})

        return checkpoint(run_block, tensor, use_reentrant=False, preserve_rng_state=False)

    @contextlib.contextmanager
    def recomputing(self, unit: int) -> Iterator[None]:
        """The block's buffers must not be updated a second time."""
        self.reach(self.chain.backward_tick(unit))
        block = self.variant.units[unit].name
        buffers = []
        for name, (module, key) in buffers_of(self.variant.model.get_submodule(block)).items():
            if isinstance(module, nn.modules.batchnorm._NormBase):
                buffers.append((module, key, module._buffers[key]))
                module._buffers[key] = module._buffers[key].clone()
            elif f"{block}.{name}" in self.variant.structure.written_buffers:
                raise InputError(
                    f"{block} changes its buffer {name}, so it cannot be recomputed. Set recompute.level to 0."
                )
        names = self.variant.units[unit].parameters
        for name in names:
            self.variant.slots[name].put(self.leaf(name, unit))
        self.seed(unit)
        self.is_in_block = True
        try:
            yield
        finally:
            self.is_in_block = False
            self.chain.make_absent(names)
            for module, key, buffer in buffers:
                module._buffers[key] = buffer

    # Weights and their gradients

    def leaf(self, name: str, unit: int) -> Tensor:
        variant, call = self.variant, self.chain.call
        slot = variant.slots[name]
        flat = call.tensor(call.weights[name], variant.dtype)
        weight = flat.view(slot.shape[::-1]).t() if name in variant.transposed else flat.view(slot.shape)
        if self.is_copied(name):
            weight = weight.to(torch.float32 if name in variant.in_fp32 else variant.dtype, copy=True)
        is_watched = name in variant.watched and unit >= self.chain.first_trained_unit
        return as_parameter(weight.detach(), name, self.trains and (slot.requires_grad or is_watched))

    def is_copied(self, name: str) -> bool:
        return name in self.variant.structure.copied or name in self.variant.in_fp32

    @contextlib.contextmanager
    def weights_bound(self, unit: int) -> Iterator[None]:
        """Gives the module the unit's weights for one forward pass, and then checks that it has let go of them."""
        leaves = {name: self.leaf(name, unit) for name in self.variant.units[unit].parameters}
        for name, leaf in leaves.items():
            self.variant.slots[name].put(leaf)
            if leaf.requires_grad:
                leaf.register_post_accumulate_grad_hook(lambda leaf, name=name: self.take_gradient(unit, name, leaf))
        checked = {name: (t._version, storage_users(t)) for name, t in leaves.items() if isinstance(t, Gathered)}
        self.weight_names = {storage_id(leaf): name for name, leaf in leaves.items() if not self.is_copied(name)}
        try:
            yield
        finally:
            self.weight_names = {}
            self.chain.make_absent(leaves)
        for name, (version, users) in checked.items():
            if leaves[name]._version != version and not (
                self.is_copied(name) and leaves[name].equal(self.leaf(name, unit))
            ):
                refuse_write(name)
            if self.is_copied(name):
                continue
            if storage_users(leaves[name]) > users:
                gc.collect()
            if storage_users(leaves[name]) > users:
                refuse_late_use(name)
            leaves[name].__class__ = Expired

    def take_gradient(self, unit: int, name: str, leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        if not self.variant.slots[name].requires_grad:
            raise InputError(f"{name} gets a gradient, although it had none in the trial at start-up, and is frozen.")
        tick = self.chain.backward_tick(unit)
        if self.is_copied(name) and tick > self.chain.tick:  # Later units have used it, and they are not finished yet.
            self.early_gradients.append((unit, name, gradient))
            return
        self.reach(tick)
        self.add_gradient(name, gradient)

    def add_gradient(self, name: str, gradient: Tensor) -> None:
        call = self.chain.call
        if name in call.gradients:  # A trial has none.
            call.tensor(call.gradients[name], torch.float32).view(gradient.shape).add_(gradient)

    def add_early_gradients(self, unit: int) -> None:
        for its_unit, name, gradient in self.early_gradients:
            if its_unit == unit:
                self.add_gradient(name, gradient)

    def pack(self, tensor: Tensor) -> object:
        storage, held = storage_id(tensor), self.block_input
        if storage is not None and storage in self.weight_names:
            parameter, offset = self.weight_names[storage], 0
        elif held and held.storage == storage and held.version == tensor._version:
            parameter, offset = None, held.offset // tensor.itemsize
        else:
            return tensor.detach(), tensor._version
        offset += tensor.storage_offset()
        return SavedView(self.unit, parameter, tensor.dtype, tensor.shape, tensor.stride(), offset)

    def unpack(self, saved: Any) -> Tensor:
        self.check_turn()
        if not self.is_in_backward:
            raise InputError("the model runs a backward pass within its forward pass, which shardwise cannot follow.")
        if not isinstance(saved, SavedView):
            tensor, version = saved
            if tensor._version != version:  # PyTorch leaves this check to the hooks.
                raise RuntimeError("a tensor that the backward pass needs has been modified by an in-place operation.")
            return tensor
        self.reach(self.chain.backward_tick(saved.unit))
        call = self.chain.call
        memory = call.view(call.input if saved.parameter is None else call.weights[saved.parameter])
        whole = memory[: len(memory) // saved.dtype.itemsize * saved.dtype.itemsize].view(saved.dtype)
        return whole.as_strided(saved.shape, saved.strides, saved.offset)
