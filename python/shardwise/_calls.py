"""train, evaluate and plan."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardwise import _installation
from shardwise._display import Display
from shardwise._errors import Error, InputError, Stopped
from shardwise._inputs import Config, Dataset, write_inputs
from shardwise._rank import Job, Values, execute
from shardwise._ranks import run_on_ranks

MOST_RANKS = 16_384


@dataclass(frozen=True)
class Result:
    """A finished run.

    >>> model = AutoModelForCausalLM.from_pretrained(result.final)
    """

    step: int
    metrics: dict[str, float]
    """The loss of the last step, and the losses of the last evaluation. It is empty if the run had finished earlier."""
    final: Path
    """A Hugging Face folder, or with LoRA a PEFT folder."""


@dataclass(frozen=True)
class Plan:
    """What a run would need on each rank. Printing it gives the report of `shardwise plan`.

    >>> plan.device_bytes < 16 * 2**30
    """

    device_bytes: int
    host_bytes: int
    disk_bytes: int
    predicted_step_s: float | None
    """None unless there is a hardware file, or the strategy is "auto"."""
    config: dict[str, Any] = field(repr=False)
    """Every setting, with the planner's choices."""
    details: dict[str, Any] = field(repr=False)
    """All that `shardwise plan --json` prints."""
    report: str = field(repr=False)

    def __str__(self) -> str:
        return self.report


def checked_ranks(ranks: int | None) -> int:
    if ranks is not None and (type(ranks) is not int or not 1 <= ranks <= MOST_RANKS):
        raise InputError(f"ranks is {ranks!r}, but it must be a whole number from 1 to {MOST_RANKS:,}.")
    return ranks or 1


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Only this user can read it. Errors name its files without the folder, which is gone by then."""
    with tempfile.TemporaryDirectory(prefix="shardwise-") as name:
        try:
            yield Path(name)
        except Error as error:
            raise type(error)(str(error).replace(name + os.sep, "")) from None


def run_here(job: Job, emit: Callable[[str, Values], None]) -> Values:
    """The library tells all ranks of a callback's exception. The rank that has raised it gets it back as it was."""
    raised: list[BaseException] = []

    def emit_and_note(kind: str, values: Values) -> None:
        try:
            emit(kind, values)
        except BaseException as error:
            raised.append(error)
            raise

    try:
        return execute(job, emit_and_note)
    except Error:
        if raised:
            raise raised[0] from None
        raise


def run(job: Job, ranks: int | None, folder: Path, display: Display) -> Values:
    def emit(kind: str, values: Values) -> None:
        if "text" in values:
            values["text"] = values["text"].replace(f"{folder}{os.sep}", "")
        display.show(kind, values)

    with contextlib.closing(display):
        if not _installation.started_by_launcher():
            return run_on_ranks(job, checked_ranks(ranks), folder, emit)
        if ranks is not None:
            raise InputError(f"ranks is {ranks}, but mpirun or srun has already started the ranks. Leave it out.")
        return run_here(job, emit)


def train(
    *configs: Config,
    train_dataset: Dataset | None = None,
    eval_dataset: Dataset | Mapping[str, Dataset] | None = None,
    ranks: int | None = None,
    on_log: Callable[[dict[str, Any]], object] | None = None,
    on_checkpoint: Callable[[Path], object] | None = None,
    quiet: bool = False,
) -> Result:
    """Trains to the end of the run, and writes its model. Ctrl-C saves and stops, and the same call resumes.

    Each config is a file, a shipped config's name, a dict or TrainingArguments, and a later one wins. The data sets
    replace `data.train` and `data.eval`. `on_log` gets the figures of every `logging_steps`-th step, and of each
    evaluation. `on_checkpoint` gets the folder of each checkpoint.

    >>> rows = [{"prompt": "2+2=", "completion": "4"}, ...]
    >>> shardwise.train("smollm2_finetune", {"max_steps": 100}, train_dataset=rows, ranks=2, on_log=print)
    """
    with scratch_folder() as folder:
        job = Job("train", write_inputs(folder, configs, train_dataset, eval_dataset))
        result = run(job, ranks, folder, Display(quiet, on_log, on_checkpoint))
    if result["stopped"]:
        raise Stopped(f"a signal has stopped the run after step {result['step']}. The same call goes on from there.")
    return Result(result["step"], result["metrics"], Path(result["final"]))


def evaluate(
    *configs: Config,
    eval_dataset: Dataset | Mapping[str, Dataset] | None = None,
    ranks: int | None = None,
    quiet: bool = False,
) -> dict[str, float]:
    """Returns the model's "eval_loss", and with several named sets also "eval_NAME_loss" for each.

    >>> shardwise.evaluate({"model": {"from": result.final}}, eval_dataset=held_out)["eval_loss"]
    """
    with scratch_folder() as folder:
        return run(Job("evaluate", write_inputs(folder, configs, None, eval_dataset)), ranks, folder, Display(quiet))


def plan(
    *configs: Config,
    train_dataset: Dataset | None = None,
    ranks: int = 1,
    hardware: str | os.PathLike[str] = "",
    host_bytes: int | None = None,
    evaluation: bool = False,
) -> Plan:
    """Says what a run would need, without weights or GPUs. It raises InputError if the run would not fit.

    `hardware` is a hardware file or a built-in name, and `host_bytes` is the RAM of a whole host.

    >>> print(shardwise.plan("llama_8b", ranks=8, hardware="h100"))
    """
    if host_bytes is not None and (type(host_bytes) is not int or not 0 < host_bytes < 2**62):
        raise InputError(f"host_bytes is {host_bytes!r}, but it must be a number of bytes, such as 64 * 2**30.")
    options = {"ranks": checked_ranks(ranks), "hardware": os.fspath(hardware), "host_bytes": host_bytes}
    display = Display()
    with scratch_folder() as folder:
        job = Job(
            "plan", write_inputs(folder, configs, train_dataset, None), options | {"evaluation": bool(evaluation)}
        )
        result = run(job, None, folder, display)
        prefix = f"{folder}{os.sep}"
    for warning in result["warnings"]:
        display.show("warning", {"text": warning.replace(prefix, "")})
    details = json.loads(result["json"])
    figures = {name: details[name] for name in ("device_bytes", "host_bytes", "disk_bytes", "predicted_step_s")}
    return Plan(**figures, config=details["config"], details=details, report=result["report"].replace(prefix, ""))
