"""Weights for trial passes, which take next to no memory however large the model is."""

import statistics
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise._bridge.parameters import Slot, tensors_in
from shardwise._errors import InputError

Result = TypeVar("Result")


class StandIns(TorchDispatchMode):
    """Makes the weights of a trial. The trial runs within this mode, which reports each operation to `observe`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.observe: Callable[[Any, Any, Any, Any], None] = lambda func, args, kwargs, result: None

    def weight(self, slot: Slot) -> Tensor:
        """Each has a storage of its own, by which its views can be recognised."""
        raise NotImplementedError

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype)

    def compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:  # Most calls only ask a fake tensor for its device.
            return torch.device("cpu")
        result = self.compute(func, args, kwargs or {})
        self.observe(func, args, kwargs or {}, result)
        return result


class Windows(StandIns):
    """Real random weights. All matrices are windows on one buffer, and vectors lie near 1 as a norm's weights do."""

    SHIFTS, STEP, PERIOD = 1021, 64, 1_000_003

    def __init__(self, slots: Iterable[Slot], dtype: torch.dtype = torch.float32) -> None:
        super().__init__(dtype)
        slots = list(slots)
        self.numbers = {slot.name: number for number, slot in enumerate(slots)}
        width = statistics.median([slot.shape[-1] for slot in slots if len(slot.shape) == 2] or [100])
        size = max(slot.elements for slot in slots) + self.SHIFTS * self.STEP
        pattern = torch.randn(min(size, self.PERIOD), generator=torch.Generator().manual_seed(0)) / width**0.5
        self.buffer = pattern.to(dtype).repeat(-(-size // len(pattern)))

    def weight(self, slot: Slot) -> Tensor:
        start = self.numbers[slot.name] % self.SHIFTS * self.STEP
        window = self.buffer[start : start + slot.elements].view(slot.shape)
        return window + 1 if len(slot.shape) < 2 and "bias" not in slot.name else torch.from_dlpack(window)


class Fakes(StandIns):
    """Weights without values. Small tensors that do not depend on them stay real, such as ids and positions, because
    transformers builds a whole attention mask wherever it cannot look at those."""

    LARGE = 1 << 22

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(dtype)
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)

    def weight(self, slot: Slot) -> Tensor:
        return self.zeros(*slot.shape, dtype=self.dtype)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        with self.mode:
            return torch.empty(shape, dtype=dtype)

    def compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        inputs = tensors_in((args, kwargs))
        if func is torch.ops.aten._grouped_mm.default:
            return self.grouped_product(*inputs)
        makes_floats = (
            not inputs and args and isinstance(args[0], list) and (kwargs.get("dtype") or self.dtype).is_floating_point
        )
        if (makes_floats and torch.Size(args[0]).numel() > 1 << 12) or any(t.numel() > self.LARGE for t in inputs):
            with self.mode:
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def grouped_product(self, left: Tensor, right: Tensor, offsets: Tensor | None = None) -> Tensor:
        """PyTorch's own rule for the shape accepts only bf16."""
        groups = () if left.dim() != right.dim() else (len(left if offsets is None else offsets),)
        return self.zeros(*groups, left.shape[-2], right.shape[-1], dtype=left.dtype)


def with_fakes_or_windows(trial: Callable[[StandIns], Result], slots: Iterable[Slot], dtype: torch.dtype) -> Result:
    """Fake tensors cost no arithmetic, but fail in a model that branches on a value or makes a shape from one."""
    fakes = Fakes(dtype)
    logger = torch._subclasses.fake_tensor.log
    was_disabled, logger.disabled = logger.disabled, True
    try:
        return trial(fakes)
    except InputError:
        raise
    except Exception:  # If the model itself is at fault, the second trial raises that again.
        pass
    finally:
        logger.disabled = was_disabled
    return trial(Windows(slots, dtype))
