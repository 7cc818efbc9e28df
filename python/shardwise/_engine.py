"""initialize, and the engine that it returns."""

import atexit
import contextlib
import hashlib
import itertools
import json
import math
import os
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from shardwise import _library
from shardwise._calls import scratch_folder
from shardwise._display import Display
from shardwise._errors import Error, InputError, describe
from shardwise._inputs import Config, write_inputs

if TYPE_CHECKING:
    from torch import Tensor, nn

    from shardwise._bridge.own_module import Blocks, Loss, OwnModule

NOTE, BUFFERS = "engine.json", "buffers.safetensors"
EVALUATED_AT_ONCE = 32  # micro-batches


def gather(value: Any) -> list[Any]:
    """Every rank's value, which JSON must be able to hold."""
    with _library.with_own_errors():
        return [json.loads(text) for text in _library.trainer().all_gather(json.dumps(value).encode())]


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """If its body fails on any rank, all ranks raise."""
    try:
        yield
    except Exception as error:
        gather([describe(error), isinstance(error, InputError)])
        raise
    for rank, failure in enumerate(gather(None)):
        if failure:
            raise (InputError if failure[1] else Error)(f"rank {rank}: {failure[0]}")


def end_all_ranks_on_exception() -> None:
    """After an exception that nobody catches, MPI's orderly end would wait for the other ranks for ever."""
    show = sys.excepthook

    def show_and_exit(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        show(kind, error, traceback)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(2 if isinstance(error, InputError) else 1)  # mpirun then ends the other ranks.

    sys.excepthook = show_and_exit


def take_first_ranks_values(tensors: Mapping[str, "Tensor"]) -> None:
    """As DDP and DeepSpeed do, for a model that each rank has initialised with other random numbers."""
    import torch

    def bytes_of(tensor: "Tensor") -> Any:
        return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy()

    digests = gather({name: hashlib.blake2b(bytes_of(tensor)).hexdigest() for name, tensor in tensors.items()})
    if any(own.keys() != digests[0].keys() for own in digests):
        raise InputError("the ranks have built different models, or only some of them have built one with weights.")
    for name, tensor in tensors.items():
        if any(own[name] != digests[0][name] for own in digests):
            with _library.with_own_errors():
                received = bytearray(_library.trainer().broadcast(bytes_of(tensor).tobytes()))
            tensor.detach().copy_(torch.frombuffer(received, dtype=tensor.dtype).view(tensor.shape))


class Engine:
    """Trains a module of your own. Every rank makes the same calls.

    >>> for micro_batches in engine.steps(loader):
    ...     metrics = engine.step(micro_batches)
    """

    def __init__(self, module: "OwnModule", configs: Sequence[Config], quiet: bool) -> None:
        from shardwise import _core

        self._module = module
        display = Display(quiet)
        with scratch_folder() as folder, _library.with_own_errors():
            files = write_inputs(folder, configs, None, None)
            bridge = _core.Bridge(lambda request, its_folder: module)
            self._session = _core.Session(_library.trainer(), files, bridge, module.task.rows, display.show)
        self._finalizer = weakref.finalize(self, self._session.close)
        atexit.register(self._finalizer)  # before MPI ends
        module.release_weights()
        status = self._session.status()
        self.rank: int = status["rank"]
        self.ranks: int = status["ranks"]
        self.accumulation: int = status["accumulation"]
        """The micro-batches that each rank runs in a step."""
        self.epoch = 0
        """How often steps() has come to the end of its loader."""
        self._batches_done = 0  # of this epoch, by all ranks
        self._batches_in_epoch = 0  # if that is known
        self._has_failed = False
        module.task.ranks = self.ranks

    @property
    def global_step(self) -> int:
        """The steps so far, including those before a load()."""
        return int(self._session.status()["step"])

    def steps(self, loader: Iterable[Any], *, sharded: bool | None = None) -> Iterator[list[Any]]:
        """Goes through one epoch, or up to `max_steps`, and yields this rank's micro-batches of each step.

        It deals the batches out to the ranks, which must all have the same loader. If `sharded` is true, each rank's
        loader already holds only its own. That is the default where it has a DistributedSampler. After load(), the
        batches that were trained on are skipped.

        >>> for epoch in range(engine.epoch, 3):
        ...     for micro_batches in engine.steps(loader):
        ...         engine.step(micro_batches)
        """
        from shardwise._batches import distributed_sampler, own_batches

        status = self._session.status()
        if sampler := distributed_sampler(loader):
            sampler.set_epoch(self.epoch)
        sharded = sampler is not None if sharded is None else sharded
        rank, ranks = (0, 1) if sharded else (self.rank, self.ranks)
        seed = hash((status["seed"], self.epoch)) % 2**31
        batches = own_batches(loader, rank, ranks, self._batches_done * ranks // self.ranks, seed)
        self._batches_in_epoch = (
            len(loader) * self.ranks // ranks if isinstance(loader, Sized) and has_length(loader) else 0
        )
        while not 0 < status["last_step"] <= self.global_step:
            own = list(itertools.islice(batches, self.accumulation))
            if (taken := sum(self._gather(len(own)))) == 0:
                self.epoch, self._batches_done = self.epoch + 1, 0
                return
            self._batches_done += taken
            yield own

    def step(self, micro_batches: Sequence[Any]) -> dict[str, Any]:
        """Runs the forward and backward passes, clips the gradient and updates the weights. A rank may have fewer
        micro-batches than `accumulation`, or none. Returns the step's line of metrics.jsonl.

        >>> engine.step([batch])["loss"]
        """
        if not isinstance(micro_batches, list) or len(micro_batches) > self.accumulation:
            raise InputError(
                f"step takes a list of up to {self.accumulation} micro-batches, which is gradient_accumulation_steps."
                " For a single batch, pass [batch]."
            )
        with self._running(micro_batches, self._session.status()["samples"]):
            metrics = self._session.step()
        metrics["epoch"] = self.epoch + (self._batches_done / self._batches_in_epoch if self._batches_in_epoch else 0)
        return metrics | {key: kind(metrics[key]) for key, kind in WHOLE_METRICS.items() if key in metrics}

    def evaluate(self, batches: Iterable[Any], *, sharded: bool | None = None) -> dict[str, float]:
        """Returns "eval_loss" over all batches, without dropout. They are dealt out as in steps().

        >>> engine.evaluate(held_out_loader)["eval_loss"]
        """
        from shardwise._batches import distributed_sampler, own_batches

        sharded = distributed_sampler(batches) is not None if sharded is None else sharded
        rest = own_batches(batches, *((0, 1) if sharded else (self.rank, self.ranks)), skipped=0, seed=0)
        total = count = 0.0
        while most := max(self._gather(len(own := list(itertools.islice(rest, EVALUATED_AT_ONCE))))):
            with self._running(own, first_sample=0):
                found = self._session.evaluate(most)
            total += found["eval_loss"] * found["count"] if found["count"] > 0 else 0
            count += found["count"]
        return {"eval_loss": total / count if count > 0 else math.nan}

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes `folder`/checkpoint-N, which any number of ranks can load, and returns that path.

        >>> engine.save("runs/vit")
        """
        from safetensors.torch import save

        buffers = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in self._buffers().items()}
        note = json.dumps({"epoch": self.epoch, "batches": self._batches_done}).encode()
        with self._checked():
            return self._session.save(folder, {NOTE: note, BUFFERS: save(buffers)})

    def load(self, folder: str | os.PathLike[str]) -> Path:
        """Goes on from a checkpoint, or from the newest checkpoint in a folder, and returns that checkpoint.

        >>> if Path("runs/vit").exists():
        ...     engine.load("runs/vit")
        """
        from safetensors.torch import load_file

        with self._checked():
            checkpoint = self._session.load(folder)
        self._module.weights.held = {}
        with failing_together():
            note, stored = json.loads((checkpoint / NOTE).read_bytes()), load_file(checkpoint / BUFFERS)
            if differing := stored.keys() ^ self._buffers().keys():
                raise InputError(f"{checkpoint}: only one of it and the model has the buffer {min(differing)}.")
            for name, buffer in self._buffers().items():
                buffer.copy_(stored[name])
        self.epoch, self._batches_done = note["epoch"], note["batches"]
        return checkpoint

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the weights into a new folder, as safetensors. transformers and PEFT load their own models from it.

        >>> safetensors.torch.load_model(model, engine.export("vit") / "model.safetensors")
        """
        model, files = self._module.model, {}
        if self._module.adapter_names() is not None:
            with tempfile.TemporaryDirectory() as scratch:
                model.peft_config[model.active_adapter].save_pretrained(scratch)
                files = {file.name: file.read_bytes() for file in Path(scratch).iterdir()}
        with self._checked():
            return self._session.export(folder, files)

    def close(self) -> None:
        """Frees the engine's memory. That also happens when the engine is deleted.

        >>> engine.close()
        """
        self._finalizer()

    def _buffers(self) -> dict[str, "Tensor"]:
        from shardwise._bridge.parameters import buffers_of

        return {name: m._buffers[key] for name, (m, key) in buffers_of(self._module.model, saved_only=True).items()}

    def _gather(self, value: int) -> list[int]:
        if self.ranks > 1:
            with self._checked():
                self._session.finish()
        return gather(value)

    @contextlib.contextmanager
    def _checked(self) -> Iterator[None]:
        if self._has_failed:
            raise Error("an earlier step has failed half way. Call initialize again, and load a checkpoint.")
        with _library.with_own_errors():
            yield

    @contextlib.contextmanager
    def _running(self, batches: Sequence[Any], first_sample: int) -> Iterator[None]:
        """Each pass seeds PyTorch's generators, so the program gets its own random state back afterwards."""
        import torch

        module = self._module
        devices = [module.device] if module.device.type == "cuda" else []
        for device in devices:  # The passes run on the library's stream, and the batches may come from another.
            torch.cuda.current_stream(device).synchronize()
        with self._checked(), torch.random.fork_rng(devices=devices):
            module.task.batches, module.task.first_sample = batches, first_sample
            self._has_failed = True
            try:
                yield
            finally:
                module.task.batches = None
                if module.chain:
                    module.chain.set_evaluating(False)
            self._has_failed = False


WHOLE_METRICS = {"step": int, "tokens": int, "skipped": bool}


def has_length(loader: Sized) -> bool:
    """A DataLoader has __len__ even where its data set is a stream."""
    return isinstance(getattr(loader, "dataset", loader), Sized)


def initialize(
    model: "nn.Module",
    *configs: Config,
    loss: "Loss",
    example: object,
    blocks: "Blocks | None" = None,
    quiet: bool = False,
) -> Engine:
    """Shards a module over the ranks that mpirun, srun or `shardwise run` has started, or else runs it on one.

    `loss(model, batch)` returns a mean, or a sum and its count. `example` is a batch of the largest size, which uses
    every part of the model. `blocks` names the modules whose weights are gathered together, as modules, names or
    classes. The default is the members of the outermost ModuleLists.

    >>> engine = shardwise.initialize(model, "ds_config.json", loss=lambda m, batch: m(**batch).loss, example=batch)
    """
    _library.require_pytorch("initialize", "torch", "safetensors", "numpy")
    _library.bridge()
    from shardwise._bridge.own_module import OwnModule
    from shardwise._bridge.parameters import Absent

    if has_other_ranks := len(gather(None)) > 1:
        end_all_ranks_on_exception()
    with failing_together():
        if any(isinstance(parameter, Absent) for parameter in model.parameters()):
            raise InputError("another engine holds this model's weights. Build the model anew.")
        module = OwnModule(model, loss, example, blocks)
    if has_other_ranks:
        take_first_ranks_values(module.weights.given | dict(model.named_buffers()))
    return Engine(module, configs, quiet)
