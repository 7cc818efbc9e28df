"""A module as one run trains it: in the run's type, with its adapters, and with some parameters frozen."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from shardwise._bridge.parameters import Slot, slots_of
from shardwise._bridge.structure import Stretch, Structure
from shardwise._errors import InputError

HEAD = "lm_head.weight"


@dataclass
class Tuning:
    """The library's Tuning."""

    frozen: list[str]
    quantized: list[str]
    adapted: list[str]
    rank: int
    alpha: float
    dropout: float
    rank_stabilized: bool
    unties_head: bool


@dataclass
class Variant:
    model: nn.Module
    dtype: torch.dtype
    structure: Structure
    units: list[Stretch]
    slots: dict[str, Slot]  # `requires_grad` says which are trained
    has_own_head: bool  # The last unit computes the loss, and the built-in head does not.
    transposed: set[str]  # The library holds a Conv1D weight transposed when it is in NF4.
    in_fp32: set[str]
    watched: set[str]  # frozen because the trial gave them no gradient

    @property
    def first_trained_unit(self) -> int:
        trains = (any(self.slots[name].requires_grad for name in unit.parameters) for unit in self.units)
        return next((number for number, does in enumerate(trains) if does), len(self.units))


def is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def add_adapters(model: nn.Module, slots: dict[str, Slot], tuning: Tuning) -> dict[str, list[Slot]]:
    """Lets PEFT put in its own layers. Returns the two new parameters for each adapted weight."""
    try:
        import peft
    except ModuleNotFoundError:
        raise InputError("LoRA on a model that PyTorch runs needs PEFT. Run: pip install peft") from None
    experts = [name for name in tuning.adapted if name in slots]
    layers = [name for name in tuning.adapted if name not in slots]
    weights = {name: name if name in slots else f"{name}.weight" for name in tuning.adapted}
    targets = {
        (id(module), key): name for name, weight in weights.items() for module, key in slots[weight].sites.values()
    }
    config = peft.LoraConfig(
        r=tuning.rank,
        lora_alpha=tuning.alpha,
        lora_dropout=tuning.dropout,
        use_rslora=tuning.rank_stabilized,
        target_modules=layers,
        target_parameters=experts or None,
        fan_in_fan_out=any(is_conv1d(model.get_submodule(name)) for name in layers),
    )
    peft.inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    added: dict[str, list[Slot]] = {}
    for layer in model.modules():
        if not isinstance(layer, peft.tuners.lora.LoraLayer):
            continue
        name = targets.get((id(layer.get_base_layer()), getattr(layer, "parameter_name", "weight")))
        if name is None:
            raise InputError(f"PEFT would also adapt {layer.get_base_layer()}, which the config does not name.")
        factors = {f"{name}.lora_A.weight": layer.lora_A["default"], f"{name}.lora_B.weight": layer.lora_B["default"]}
        added[weights[name]] = [
            Slot(key, tuple(factor.weight.shape), True, {key: (factor, "weight")}) for key, factor in factors.items()
        ]
    if missing := [name for name, weight in weights.items() if weight not in added]:
        raise InputError(f"PEFT puts no adapter on {missing[0]}. Leave it out of lora.target_modules.")
    return added


def parameters_in_fp32(model: nn.Module, slots: dict[str, Slot], dtype: torch.dtype) -> set[str]:
    """Batch normalisation needs its parameters in the type of its statistics."""
    norms = {id(module) for module in model.modules() if isinstance(module, nn.modules.batchnorm._NormBase)}
    return {name for name, slot in slots.items() if id(slot.sites[name][0]) in norms and dtype != torch.float32}


def make_variant(
    model: nn.Module, dtype: torch.dtype, structure: Structure, units: list[Stretch], has_own_head: bool, tuning: Tuning
) -> Variant:
    slots = slots_of(model)
    units = [replace(unit, parameters=set(unit.parameters)) for unit in units]
    frozen = set(tuning.frozen)
    if tuning.unties_head and has_own_head:
        tied = next(slot for slot in slots.values() if HEAD in slot.sites)
        slots[HEAD] = Slot(HEAD, tied.shape, True, {HEAD: tied.sites.pop(HEAD)})
        units[-1].parameters ^= {tied.name, HEAD}
    for name, slot in slots.items():
        slot.requires_grad = name not in frozen
    is_training = model.training
    for weight, factors in (add_adapters(model, slots, tuning) if tuning.adapted else {}).items():
        slots |= {factor.name: factor for factor in factors}
        for unit in units:
            if weight in unit.parameters:
                unit.parameters |= {factor.name for factor in factors}
        model.train(is_training)
    transposed = {name for name in tuning.quantized if is_conv1d(slots[name].sites[name][0])}
    watched = set() if tuning.adapted else structure.without_gradient
    in_fp32 = parameters_in_fp32(model, slots, dtype)
    return Variant(model, dtype, structure, units, slots, has_own_head, transposed, in_fp32, watched)
