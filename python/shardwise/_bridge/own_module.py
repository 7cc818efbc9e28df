"""The module, loss and batches that a program gives to shardwise.initialize."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from shardwise._bridge.call import Call, Outputs, Piece
from shardwise._bridge.files import is_of_transformers
from shardwise._bridge.fresh import initial_value
from shardwise._bridge.module import Module
from shardwise._bridge.parameters import buffers_of, make_absent, slots_of, tensors_in
from shardwise._bridge.stand_ins import with_fakes_or_windows
from shardwise._bridge.structure import trace, usual_blocks
from shardwise._errors import InputError

Loss = Callable[[Any, Any], Tensor | tuple[Tensor, Tensor | float]]
Blocks = type | Iterable[nn.Module | str | type]


def rows_of(batch: object) -> int:
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.dim() > 0), 1)


def tokens_of(batch: object) -> Tensor | int:
    """For the metrics. A batch without `input_ids` counts each row as one token."""
    if not isinstance(batch, Mapping) or not isinstance(ids := batch.get("input_ids"), Tensor):
        return rows_of(batch)
    mask = batch.get("attention_mask")
    return mask.count_nonzero() if isinstance(mask, Tensor) and mask.shape == ids.shape else ids.numel()


def moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Mapping) and hasattr(batch, "to"):  # transformers' BatchEncoding, whose to() is in place
        kind: Any = type(batch)
        return kind(moved(dict(batch), device))
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


@dataclass
class OwnTask:
    loss: Loss
    example: object
    rows: int
    row_length: int = 1
    batches: Sequence[object] | None = None  # this rank's, while the library runs them
    first_sample: int = 0
    ranks: int = 1

    def trial_batch(self, row_length: int) -> tuple[dict[str, Tensor], list[int]]:
        return {}, [row * self.row_length for row in range(self.rows + 1)]

    def pieces(self, call: Call, device: torch.device) -> list[Piece]:
        batches = [self.example] if self.batches is None else self.batches
        number = 0 if self.batches is None else (call.samples[0] - self.first_sample) // (self.rows * self.ranks)
        return [
            Piece(call.samples[0], functools.partial(self.run, moved(b, device))) for b in batches[number : number + 1]
        ]

    def run(self, batch: object, model: nn.Module) -> Outputs:
        result = self.loss(model, batch)
        value, count = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        if not isinstance(value, Tensor) or value.numel() != 1 or (isinstance(count, Tensor) and count.numel() != 1):
            kind = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise InputError(f"`loss` must return a mean, or a sum and its count, but it has returned {kind}.")
        value = value.float().reshape(())
        if count is None:  # Any count gives the mean of the means. This one keeps the gradients at their usual size.
            count = self.rows * self.row_length
            value = value * count
        numbers = (torch.as_tensor(one).detach().to(value.device, torch.float32) for one in (count, tokens_of(batch)))
        return Outputs(dict(enumerate([value, *(number.reshape(()) for number in numbers)])))


def named_blocks(model: nn.Module, blocks: Blocks) -> list[str]:
    modules, names = dict(model.named_modules()), []
    for wanted in [blocks] if isinstance(blocks, type | str) else blocks:
        found = [
            name
            for name, module in modules.items()
            if name and (isinstance(module, wanted) if isinstance(wanted, type) else wanted in (name, module))
        ]
        if not found:
            raise InputError(f"`blocks` names {wanted!r}, but the model has no such module.")
        for name in found:
            is_list = isinstance(modules[name], nn.ModuleList | nn.ModuleDict)
            names += [f"{name}.{member}" for member, _ in modules[name].named_children()] if is_list else [name]
    return list(dict.fromkeys(names))


class OwnModule(Module):
    buffers_may_change = True
    task: OwnTask

    def __init__(self, model: nn.Module, loss: Loss, example: object, blocks: Blocks | None) -> None:
        if any(getattr(module, "gradient_checkpointing", False) is True for module in model.modules()):
            raise InputError(
                "the model has gradient checkpointing of its own. Switch that off, and set recompute.level to 4."
            )
        slots = slots_of(model)
        if not any(slot.requires_grad for slot in slots.values()):
            raise InputError("the model has no parameter that requires a gradient.")
        self.unset_buffers: dict[str, Tensor] = {}
        for name, (module, key) in buffers_of(model).items():
            if module._buffers[key].is_meta:
                if (value := initial_value(model, slots, name, seed=0)) is None:
                    value = self.unset_buffers[name] = torch.zeros_like(module._buffers[key], device="cpu")
                module._buffers[key] = value
        example = moved(example, torch.device("cpu"))
        task = OwnTask(loss, example, rows_of(example))
        names = usual_blocks(model) if blocks is None else named_blocks(model, blocks)
        traced = functools.partial(trace, model, slots, names, lambda: [task.run(example, model).sums[0]])
        structure = with_fakes_or_windows(traced, slots.values(), torch.float32)
        # The plan counts in tokens, so a row has as many as the first block's input has vectors for it.
        shapes = [stretch.input_shape for stretch in structure.stretches if stretch.input_shape]
        task.row_length = max(1, math.prod(shapes[0][:-1]) // task.rows) if shapes else 1
        super().__init__(model, slots, structure, task.rows * task.row_length, task, head=None)
        if all(name in structure.without_gradient or not slots[name].requires_grad for name in self.sharded):
            raise InputError("the loss of the example has no gradient for any parameter of the model.")

    def instance(self, dtype: torch.dtype) -> nn.Module:
        def cast(module: nn.Module, args: Any, kwargs: Any) -> Any:
            return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs))

        if dtype != torch.float32:
            self.model.register_forward_pre_hook(cast, with_kwargs=True)
        return self.model

    def footprints(self, tuning: str, type_name: str, row_length: int, recomputes: bool) -> str:
        self.latest = tuning, type_name
        return super().footprints(tuning, type_name, row_length, recomputes)

    def configure(self, gpu: int | None, threads: int, reproducible: bool, tf32: bool) -> None:
        for name, (module, key) in buffers_of(self.model).items():
            if module._buffers[key] is self.unset_buffers.get(name):
                raise InputError(f"the buffer {name} is on the meta device, and no file or reset_parameters() sets it.")
        super().configure(gpu, threads, reproducible, tf32)

    def release_weights(self) -> None:
        """Once the library has the weights. Only frozen ones stay, for a later load or export."""
        variant = self.variant(*self.latest)
        make_absent(variant.slots.values(), variant.dtype, self.device)
        for name in self.sharded:
            if variant.slots[name].requires_grad:
                self.weights.given.pop(name, None)
        self.weights.held = {}

    def adapter_names(self) -> dict[str, str] | None:
        """PEFT's names in its files, if the model is a PeftModel and its adapter holds all that is trained."""
        if not type(self.model).__module__.startswith("peft."):
            return None
        import peft

        tensors = {name: torch.empty(slot.shape, device="meta") for name, slot in self.slots.items()}
        own = {id(tensor): name for name, tensor in tensors.items()}
        adapter = self.model.active_adapter
        saved = peft.get_peft_model_state_dict(self.model, tensors, adapter, save_embedding_layers=False)
        names = {own[id(tensor)]: key for key, tensor in saved.items() if id(tensor) in own}
        trained = (name for name in self.sharded if self.slots[name].requires_grad)
        return names if len(names) == len(saved) and names.keys() >= set(trained) else None

    def stored_form(self) -> str:
        if (names := self.adapter_names()) is None:
            return super().stored_form()
        renamed = {name: [names[name]] if name in names else [] for name in self.sharded}
        idle = [name for name in names if name not in renamed]
        given = [
            entry | {"name": names[entry["own"]]}
            for entry in self.weights.stored_form()["given"]
            if entry["own"] in idle
        ]
        return json.dumps(self.weights.stored_form() | {"renamed": renamed, "given": given, "is_adapter": True})

    def facts(self) -> dict[str, Any]:
        name = type(self.model).__name__
        config = {"model_type": name}
        if is_of_transformers(self.model):
            config = json.loads(self.model.config.to_json_string()) | {"architectures": [name]}
        counts = [{"name": count, "divisor": "tokens", "weight": 0} for count in ("count", "counted_tokens")]
        return {
            "task": "own",
            "terms": [{"name": "loss", "divisor": "second_term", "weight": 1}, *counts],
            "config": config,
            "libraries": f"PyTorch {torch.__version__}",
            "vocabulary": 0,
            "context": self.task.row_length,
            "end_token": None,
        }
