"""A module's parameters, and the tensors that take their places while the library holds their values."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from shardwise._errors import InputError


@dataclass(eq=False)
class Slot:
    """One parameter, with every module attribute that refers to it."""

    name: str
    shape: tuple[int, ...]
    requires_grad: bool
    sites: dict[str, tuple[nn.Module, str]] = field(default_factory=dict)  # by each of its names

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def get(self) -> Tensor:
        module, attribute = self.sites[self.name]
        return module._parameters[attribute]

    def put(self, tensor: Tensor) -> None:
        for module, attribute in self.sites.values():
            module._parameters[attribute] = tensor


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """A tied parameter goes by the name under which transformers saves it, or else by its first name."""
    tied_to_another = getattr(model, "all_tied_weights_keys", {})
    by_identity: dict[int, Slot] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in module._parameters.items():
            if tensor is None or tensor.numel() == 0:
                continue
            name = f"{prefix}.{attribute}".lstrip(".")
            if not tensor.is_floating_point():
                raise InputError(
                    f"the parameter {name} is of type {tensor.dtype}, but only real numbers can be sharded."
                )
            slot = by_identity.setdefault(id(tensor), Slot(name, tuple(tensor.shape), tensor.requires_grad))
            slot.sites[name] = (module, attribute)
            if slot.name in tied_to_another and name not in tied_to_another:
                slot.name = name
    return {slot.name: slot for slot in by_identity.values()}


def buffers_of(model: nn.Module, *, saved_only: bool = False) -> dict[str, tuple[nn.Module, str]]:
    return {
        f"{prefix}.{attribute}".lstrip("."): (module, attribute)
        for prefix, module in model.named_modules()
        for attribute, tensor in module._buffers.items()
        if tensor is not None and not (saved_only and attribute in module._non_persistent_buffers_set)
    }


def tensors_in(value: object) -> list[Tensor]:
    leaves = tree_leaves(dict(value) if isinstance(value, Mapping) else value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def storage_id(tensor: Tensor) -> int | None:
    """It is equal for a tensor and its views."""
    has_storage = tensor.layout == torch.strided and not isinstance(tensor, Absent)
    return int(tensor.untyped_storage()._cdata) if has_storage else None


def storage_users(tensor: Tensor) -> int:
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


@contextlib.contextmanager
def on_trial(
    model: nn.Module, copy_buffer: Callable[[Tensor], Tensor] = lambda t: t.to("cpu", copy=True)
) -> Iterator[None]:
    """Undoes all that happens meanwhile to the modules' attributes, parameters and buffers, and to the random state."""
    tables = [table for module in model.modules() for table in (vars(module), module._parameters, module._buffers)]
    before = [dict(table) for table in tables]
    for module, attribute in buffers_of(model).values():
        module._buffers[attribute] = copy_buffer(module._buffers[attribute])
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)


class Absent(Tensor):
    """A parameter whose weights are not gathered. A meta tensor would not do, since `linear` accepts one."""

    label: str
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: type["Absent"], slot: Slot, dtype: torch.dtype, device: torch.device) -> "Absent":
        tensor: Absent = Tensor._make_wrapper_subclass(
            cls, slot.shape, dtype=dtype, device=device, requires_grad=slot.requires_grad
        )
        tensor.label, tensor._is_param = slot.name, True
        return tensor

    def __repr__(self) -> str:
        return f"<{self.label} of shape {list(self.shape)}, sharded by shardwise>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        name = next(tensor.label for tensor in tensors_in((args, kwargs)) if isinstance(tensor, Absent))
        raise InputError(
            f"{name} is used while its weights are not gathered. A parameter can be read only by the part of the model"
            " that has read it in the trial at start-up. In a program of your own, give initialize an example that"
            " uses the parameter, and run the model only through engine.step and engine.evaluate. engine.export"
            " writes its weights."
        )


class Gathered(nn.Parameter):
    """A parameter that views its unit's gathered weights, for one pass. Every write to it changes its `_version`."""

    label: str

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        refuse_write(self.label)

    def set_(self, *source: Any, **options: Any) -> Tensor:
        # torch.nn.utils.parametrize sets a parameter to itself.
        return self if len(source) == 1 and source[0] is self else refuse_write(self.label)


class Expired(Gathered):
    """The same after its pass, when the memory may hold other values. Autograd still needs it for its gradient."""

    HARMLESS = frozenset({"shape", "dtype", "device", "ndim", "requires_grad", "grad", "size", "dim", "numel"})

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_property = func.__name__ in ("__get__", "__set__")
        if (func.__self__.__name__ if is_property else func.__name__) not in cls.HARMLESS:
            refuse_late_use(next(t.label for t in tensors_in((args, kwargs)) if isinstance(t, Expired)))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def as_parameter(tensor: Tensor, name: str, requires_grad: bool) -> Tensor:
    if type(tensor) is not Tensor:  # a fake tensor, which cannot change its class
        return nn.Parameter(tensor, requires_grad)
    parameter = Tensor._make_subclass(Gathered, tensor, requires_grad)
    parameter.label = name
    return parameter


def make_absent(slots: Iterable[Slot], dtype: torch.dtype, device: torch.device) -> dict[str, Absent]:
    guards = {}
    for slot in slots:
        guards[slot.name] = Absent(slot, dtype, device)
        slot.put(guards[slot.name])
    return guards


def refuse_write(name: str) -> NoReturn:
    raise InputError(
        f"the model writes to its own parameter {name} while it runs. That would change only a gathered copy, so"
        " shardwise cannot train it."
    )


def refuse_late_use(name: str) -> NoReturn:
    raise InputError(
        f"the model keeps {name}, or a view of it, beyond the block that has read it. Its memory is reused by then."
        " Let the model keep a copy, with .clone()."
    )
