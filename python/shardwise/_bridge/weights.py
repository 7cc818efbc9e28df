"""Where a module's starting weights come from, and the form in which its tensors are written."""

from typing import Any

import torch
from safetensors.torch import _TYPES
from torch import Tensor, nn

from shardwise._bridge.files import Files, meta
from shardwise._bridge.fresh import initial_value
from shardwise._bridge.parameters import Slot, buffers_of
from shardwise._errors import InputError

TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}
SCORE = "score.weight"  # A classifier's head, which the folder of a language model lacks.


class Weights:
    """`sharded` names the parameters that the library holds. The model reads no other, such as a vision tower's."""

    def __init__(self, model: nn.Module, slots: dict[str, Slot], sharded: list[str], buffers_may_change: bool) -> None:
        self.model, self.slots, self.sharded, self.buffers_may_change = model, slots, sharded, buffers_may_change
        self.given = {name: slot.get().detach() for name, slot in slots.items() if not slot.get().is_meta}
        self.folder: Files | None = None
        self.form: Files | None = None
        self.held: dict[str, Tensor] = {}  # the latest tensors that were made, since the library reads them in runs

    def open(self, stored: dict[str, Any]) -> None:
        self.folder = self.form = files = Files(self.model, self.slots, stored)
        files.check([name for name in self.sharded if name != SCORE])
        self.given.clear()
        for name, (module, key) in buffers_of(self.model, saved_only=True).items():
            if group := files.group_of(name):
                module._buffers[key] = files.convert(group, files.read_stored)[name].to(
                    module._buffers[key].dtype, copy=True
                )

    def value(self, name: str, seed: int) -> Tensor:
        if name not in self.held:
            self.held = {}
            if self.folder and (group := self.folder.group_of(name)):
                made = self.folder.convert(group, self.folder.read_stored)
            elif name in self.given:
                made = {name: self.given[name]}
            elif (fresh := initial_value(self.model, self.slots, name, seed)) is not None:
                made = {name: fresh}
            else:
                raise InputError(
                    f"{name} has no values, and neither its module nor any around it has a reset_parameters() that"
                    " sets them. Add one, or name a folder of weights in model.from."
                )
            self.held = {own: tensor.reshape(-1) for own, tensor in made.items()}
        return self.held[name]

    def bytes_of(self, name: str, seed: int) -> bytes:
        if name in self.slots:
            tensor = self.value(name, seed)
        else:
            module, key = buffers_of(self.model)[name]
            tensor = module._buffers[key]
        return bytes(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())

    def files(self) -> Files:
        self.form = self.form or Files(self.model, self.slots, None)
        return self.form

    def stored_form(self) -> dict[str, Any]:
        """
        renamed     for a sharded parameter that is stored as it is: its names in the files
        converted   the groups of other sharded parameters, each with its tensors in the files
        scalars     the parameters without dimensions
        copied      the folder's tensors that are written as they are
        unexpected  those among them that transformers would warn of
        given       tensors that bytes_of() gives
        """
        files, sharded = self.files(), set(self.sharded)
        renamed: dict[str, list[str]] = {}
        converted, given, copied = [], [], list(files.unmatched) if self.folder else []
        buffers = {
            name: module._buffers[key] for name, (module, key) in buffers_of(self.model, saved_only=True).items()
        }
        for group in files.groups.values():
            own = [files.canonical.get(name, name) for name in group.own]
            if sharded.issuperset(own) and group.converter is None:
                renamed.setdefault(own[0], []).extend(group.sources)
            elif sharded.issuperset(own):
                stored = files.reverted({name: meta(files.shapes[name]) for name in own})
                converted.append({"own": own, "stored": {key: list(t.shape) for key, t in stored.items()}})
            elif sharded.intersection(own):
                raise InputError(f"one tensor in the files holds {' and '.join(own)}, and the model uses only a part.")
            elif self.folder and not (self.buffers_may_change and group.target in buffers):
                copied.extend(group.sources)
            else:
                for name in own:
                    tensor = buffers[name] if name in buffers else self.given.get(name, meta(files.shapes[name]))
                    stored_name = name if group.converter else next(iter(group.sources))
                    entry = {"own": name, "name": stored_name, "type": TYPE_NAMES[tensor.dtype], "bytes": tensor.nbytes}
                    given.append(entry | {"shape": list(tensor.shape)})
        return {
            "renamed": renamed,
            "converted": converted,
            "scalars": [name for name in self.sharded if not self.slots[name].shape],
            "copied": copied,
            "unexpected": files.unexpected(),
            "given": given,
            "is_adapter": False,
        }
