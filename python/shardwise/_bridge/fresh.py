"""The starting values of a module that was built without weights, one tensor at a time, by its own initialisation."""

import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from shardwise._bridge.parameters import Slot, buffers_of, on_trial


def initialisers(model: nn.Module, name: str) -> Iterator[tuple[str, nn.Module, nn.Module | None]]:
    """The module that holds a tensor and then its ancestors, since a parent may draw a child's weights anew. Each comes
    with the model of transformers that it belongs to, if any."""
    parts = name.split(".")[:-1]
    paths = [".".join(parts[:length]) for length in range(len(parts), -1, -1)]
    modules = [model.get_submodule(path) for path in paths]
    for place, (path, module) in enumerate(zip(paths, modules, strict=True)):
        yield path, module, next((outer for outer in modules[place:] if hasattr(outer, "initialize_weights")), None)


def initial_value(model: nn.Module, slots: dict[str, Slot], name: str, seed: int) -> Tensor | None:
    """It depends only on the seed and the name. It is None if no initialiser sets all of the tensor."""
    with on_trial(model, lambda buffer: buffer.to("meta")), torch.no_grad():
        for slot in slots.values():
            slot.put(nn.Parameter(torch.empty(slot.shape, device="meta")))
        if name in slots:
            names, unset = list(slots[name].sites), torch.nan
            slots[name].put(nn.Parameter(torch.full(slots[name].shape, unset)))
            holder, key = slots[name].sites[name]
        else:
            holder, key = buffers_of(model)[name]
            buffer = holder._buffers[key]
            names, unset = [name], torch.nan if buffer.is_floating_point() else -(2**7)
            holder._buffers[key] = torch.full(buffer.shape, unset, dtype=buffer.dtype)
        for path, module, owner in (one for its_name in names for one in initialisers(model, its_name)):
            digest = hashlib.sha256(f"{seed} {name} {path}".encode()).digest()
            torch.default_generator.manual_seed(int.from_bytes(digest[:7], "little"))
            if owner is not None:
                owner._init_weights(module)
            elif reset := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None)):
                reset()
        value = getattr(holder, key).detach()
    is_unset = (
        value.max().isnan() if value.is_floating_point() else value.dtype != torch.bool and (value == unset).any()
    )
    return None if is_unset else value
