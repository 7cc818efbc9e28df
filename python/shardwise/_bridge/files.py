"""How a module's tensors lie in a folder. transformers renames some as it loads them, and fuses or reshapes others.

Its functions for that are internal, which is why pyproject.toml allows only a range of its versions.
"""

import copy
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from shardwise._bridge.parameters import Slot, buffers_of
from shardwise._errors import InputError

Shapes = dict[str, tuple[int, ...]]


@dataclass
class Group:
    """Tensors of the folder that together make one or more tensors of the module."""

    target: str
    converter: Any = None
    sources: dict[str, str | None] = field(default_factory=dict)  # each with the converter's pattern that it matches
    own: Shapes = field(default_factory=dict)


def meta(shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, device="meta")


def is_of_transformers(model: nn.Module) -> bool:
    return any(kind.__module__ == "transformers.modeling_utils" for kind in type(model).__mro__)


class Files:
    """`stored` has each tensor's file and shape. Without it, the tensors lie as transformers would save them."""

    def __init__(self, model: nn.Module, slots: dict[str, Slot], stored: dict[str, dict[str, Any]] | None) -> None:
        self.model = model
        buffers = {name: tuple(m._buffers[key].shape) for name, (m, key) in buffers_of(model, saved_only=True).items()}
        self.shapes: Shapes = {name: slot.shape for slot in slots.values() for name in slot.sites} | buffers
        self.canonical = {name: slot.name for slot in slots.values() for name in slot.sites}
        self.transforms: list[Any] | None = None
        if stored is None:
            own = self.reverted({name: meta(self.shapes[name]) for name in (*slots, *buffers)})
            stored = {name: {"shape": tensor.shape} for name, tensor in own.items()}
        self.stored = stored
        self.groups: dict[str, Group] = {}
        self.unmatched: list[str] = []
        self.match()

    def match(self) -> None:
        known = {name: meta(shape) for name, shape in self.shapes.items()}
        rename, keys = self.renaming(known)
        for key in keys:
            target, pattern, converter = rename(key)
            if target not in known:
                self.unmatched.append(key)
                continue
            self.groups.setdefault(target, Group(target, converter)).sources[key] = pattern
        self.transforms = [transform for transform in self.transforms or [] if transform.was_used()]
        for group in self.groups.values():
            converted = self.convert(group, lambda key: meta(self.stored[key]["shape"]))
            group.own = {name: tuple(tensor.shape) for name, tensor in converted.items()}

    def renaming(self, known: dict[str, Tensor]) -> tuple[Callable[[str], tuple[str, str | None, Any]], list[str]]:
        """Returns a function from a stored name to its target, pattern and converter, and the names in their order."""
        if not is_of_transformers(self.model):
            return lambda key: (key, None, None), list(self.stored)
        from transformers import conversion_mapping
        from transformers import core_model_loading as loading

        self.transforms = conversion_mapping.get_model_conversion_mapping(self.model)
        renamings = [one for one in self.transforms if isinstance(one, loading.WeightRenaming)]
        converters = [one for one in self.transforms if isinstance(one, loading.WeightConverter)]
        by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
        prefix = self.model.base_model_prefix

        def rename(key: str) -> tuple[str, str | None, Any]:
            if (packed := re.fullmatch(r"(.*)_(blocks|scales)", key)) and packed[1] in known:
                return packed[1], packed[2], MXFP4
            target, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
            if target not in known and key in known:
                return key, None, None
            return target, pattern, by_pattern.get(pattern)

        return rename, sorted(self.stored, key=loading.dot_natural_key)

    def convert(self, group: Group, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if group.converter is None:
            return {group.target: read(next(iter(group.sources)))}
        if group.converter is MXFP4:
            return {group.target: from_mxfp4(**{str(part): read(key) for key, part in group.sources.items()})}
        converter = copy.deepcopy(group.converter)
        for key, pattern in group.sources.items():
            converter.add_tensor(group.target, key, pattern, functools.partial(read, key))
        try:
            converted = converter.convert(group.target, model=self.model, config=self.model.config)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"the folder's tensors for {group.target} do not fit together: {error}") from None
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in converted.items()}

    def reverted(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of convert()."""
        if not is_of_transformers(self.model):
            return tensors
        from transformers.core_model_loading import revert_weight_conversion

        self.model._weight_conversions = self.transforms
        return dict(revert_weight_conversion(self.model, tensors))

    def read_stored(self, key: str) -> Tensor:
        with safe_open(self.stored[key]["file"], framework="pt") as file:
            return file.get_tensor(key)

    def group_of(self, name: str) -> Group | None:
        return next((group for group in self.groups.values() if name in group.own), None)

    def unexpected(self) -> list[str]:
        """The unmatched tensors, apart from those that transformers expects a folder to have beside the model."""
        patterns = getattr(self.model, "_keys_to_ignore_on_load_unexpected", None) or ()
        patterns = [*patterns, r"rotary_emb\.inv_freq", r"(^|\.)position_ids$"]
        return [key for key in self.unmatched if not any(re.search(pattern, key) for pattern in patterns)]

    def check(self, parameters: list[str]) -> None:
        """The library itself checks the shapes of the parameters that are not converted."""
        found: dict[str, list[Group]] = {}
        for group in self.groups.values():
            for name, shape in group.own.items():
                found.setdefault(self.canonical.get(name, name), []).append(group)
                if (group.converter or name not in self.canonical) and shape != self.shapes.get(name):
                    raise InputError(
                        f"the folder's weights make {name} of shape {list(shape)}, but the model's config makes it"
                        f" {list(self.shapes.get(name, ()))}."
                    )
        folder = next((entry["file"] for entry in self.stored.values()), "/").rpartition("/")[0]
        for name in parameters:
            if name not in found:
                raise InputError(f"{folder}: the weights lack {name}, which this model needs.")
            first, *others = (next(iter(group.sources)) for group in found[name])
            if other := next((key for key in others if not self.read_stored(first).equal(self.read_stored(key))), None):
                raise InputError(
                    f"{folder}: {first} differs from {other}, but the model ties them. Set model.tie_word_embeddings"
                    " to false."
                )


MXFP4 = object()  # the converter of gpt-oss's experts, which its folders hold in 4 bits


def from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """bf16 holds these values exactly."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, outputs, groups, packed = blocks.shape
    result = torch.empty(experts, 2 * groups * packed, outputs, dtype=torch.bfloat16, device=blocks.device)
    for expert in range(0 if blocks.is_meta else experts):
        result[expert] = convert_moe_packed_tensors(blocks[expert : expert + 1], scales[expert : expert + 1])[0]
    return result
