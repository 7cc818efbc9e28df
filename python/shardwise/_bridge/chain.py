"""Takes the plan's passes, and lets each micro-batch's flight go on as far as that pass allows.

Time is counted in ticks: a micro-batch passes forward through units 0 to N - 1 at those ticks, and backward through
unit u at tick 2N - u.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from shardwise._bridge.call import Call, Task
from shardwise._bridge.flight import Flight
from shardwise._bridge.parameters import buffers_of, make_absent
from shardwise._bridge.structure import Stretch, wrap_forward
from shardwise._bridge.variant import Variant
from shardwise._errors import InputError


class Chain:
    def __init__(
        self,
        variant: Variant,
        task: Task,
        device: torch.device,
        thread_context: Callable[[], contextlib.AbstractContextManager[Any]],
        buffers_may_change: bool,
    ) -> None:
        self.variant, self.task, self.device, self.thread_context = variant, task, device, thread_context
        self.last_unit = len(variant.units) - 1
        self.first_trained_unit = variant.first_trained_unit
        self.generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            self.generators.append(torch.cuda.default_generators[device.index])
        self.flights: dict[int, list[Flight]] = {}  # by the first sample of their micro-batch
        self.flight: Flight | None = None  # that is running
        self.call: Call
        self.tick = 0
        self.training_modules: list[nn.Module] | None = None  # during an evaluation

        model = variant.model
        self.guards = make_absent(variant.slots.values(), variant.dtype, device)
        self.attributes = [(model.get_submodule(name), key) for name, key in variant.structure.attributes]
        saved = {} if buffers_may_change else buffers_of(model, saved_only=True)
        self.fixed_buffers = {
            name: (m, key, m._buffers[key], m._buffers[key]._version) for name, (m, key) in saved.items()
        }
        self.wrap_modules()

    def wrap_modules(self) -> None:
        def wrapper(
            method: Callable[..., Any], what: object, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
        ) -> Any:
            return method(self.flight, what, forward, args, kwargs) if self.flight else forward(*args, **kwargs)

        blocks = {unit.block: self.variant.model.get_submodule(unit.block) for unit in self.variant.units if unit.block}
        within_blocks = {module for block in blocks.values() for module in block.modules()}
        layers: dict[nn.Module, set[str]] = {}
        for name, slot in self.variant.slots.items():
            for module, _ in slot.sites.values():
                if module not in within_blocks and not any(module.children()):
                    layers.setdefault(module, set()).add(name)
        for module, names in layers.items():
            wrap_forward(module, functools.partial(wrapper, Flight.run_layer, names))
        for name, block in blocks.items():
            wrap_forward(block, functools.partial(wrapper, Flight.run_block, name))

    def forward_tick(self, unit: int, trains: bool) -> int:
        """In training, a unit that computes the loss runs both directions in its backward pass."""
        return self.backward_tick(unit) if trains and self.variant.has_own_head and unit == self.last_unit else unit

    def backward_tick(self, unit: int) -> int:
        return 2 * len(self.variant.units) - unit

    def unit_at(self, tick: int) -> Stretch:
        return self.variant.units[min(tick, self.backward_tick(tick))]

    def make_absent(self, names: Iterable[str]) -> None:
        for name in names:
            self.variant.slots[name].put(self.guards[name])

    def run(self, call: Call) -> None:
        self.call = call
        self.tick = self.backward_tick(call.unit) if call.phase == "backward" else call.unit
        key = call.samples[0]
        try:
            if key not in self.flights:
                self.set_evaluating(call.phase == "evaluate")
                trains = call.phase != "evaluate" and self.first_trained_unit <= self.last_unit
                self.flights[key] = [Flight(self, piece, trains) for piece in self.task.pieces(call, self.device)]
            flights = self.flights[key]
            for flight in flights:
                self.advance(flight)
            has_backward = call.phase != "evaluate" and self.first_trained_unit <= self.last_unit
            if self.tick == (self.backward_tick(self.first_trained_unit) if has_backward else self.last_unit):
                self.abandon(self.flights.pop(key))  # Any rest of a backward pass leads to no trained parameter.
                self.check_buffers()
        except BaseException:
            self.abandon([flight for flights in self.flights.values() for flight in flights])
            self.flights.clear()
            raise

    def advance(self, flight: Flight) -> None:
        unit = self.call.unit
        if flight.awaited <= self.tick and not flight.coroutine.is_done:
            is_forward = self.tick == self.forward_tick(unit, flight.trains)
            flight.seed(unit)
            with self.turn_of(flight), flight.weights_bound(unit) if is_forward else contextlib.nullcontext():
                flight.coroutine.resume()
        if self.call.phase == "backward":
            flight.add_early_gradients(unit)

    @contextlib.contextmanager
    def turn_of(self, flight: Flight) -> Iterator[None]:
        """Some models leave tensors on their modules for later blocks. Each flight gets its own back."""
        for (module, key), value in flight.attributes.items():
            vars(module)[key] = value
        self.flight = flight
        try:
            yield
        finally:
            self.flight = None
        flight.attributes = {(module, key): vars(module)[key] for module, key in self.attributes if key in vars(module)}

    def abandon(self, flights: list[Flight]) -> None:
        for flight in flights:
            flight.coroutine.abandon()
            flight.early_gradients.clear()
            flight.attributes.clear()

    def set_evaluating(self, evaluates: bool) -> None:
        """Afterwards each module gets back the mode that it had."""
        if evaluates and self.training_modules is None:
            self.training_modules = [module for module in self.variant.model.modules() if module.training]
            self.variant.model.eval()
        elif not evaluates and self.training_modules is not None:
            for module in self.training_modules:
                module.training = True
            self.training_modules = None

    def check_buffers(self) -> None:
        for name, (module, key, buffer, version) in self.fixed_buffers.items():
            if module._buffers[key] is not buffer or buffer._version != version:
                raise InputError(
                    f"the model changes its buffer {name} while it runs. Each rank would end with other values, so"
                    " shardwise cannot train it."
                )
