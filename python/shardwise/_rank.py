"""One rank's part of a call: the only module that runs the native library for train, evaluate and plan.

As a process that _ranks.py has started, it finds its job in a folder, and appends its events to a file there.
"""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shardwise._errors import Error, InputError
from shardwise._library import RankFailure, bridge, trainer, with_own_errors

Values = dict[str, Any]
Emit = Callable[[str, Values], None]

JOB, EVENTS, LIFELINE = "job.json", "events.jsonl", "lifeline"


@dataclass
class Job:
    call: Literal["train", "evaluate", "plan"]
    files: list[str]
    options: Values = field(default_factory=dict)  # of plan


def execute(job: Job, emit: Emit) -> Values:
    with with_own_errors():
        from shardwise import _core

        if job.call == "plan":
            return _core.plan(bridge(), job.files, **job.options)
        return trainer().train(job.files, emit) if job.call == "train" else trainer().evaluate(job.files, emit)


def stop_when_released(lifeline: Path) -> None:
    """The caller writes to this pipe to ask for a stop. If the caller dies, the pipe closes, to the same effect."""
    pipe = os.open(lifeline, os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(pipe, True)
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGUSR1)  # Training saves and stops. Before the first step, the process just ends.


def main() -> None:
    folder = Path(sys.argv[1])
    job = Job(**json.loads((folder / JOB).read_text("utf-8")))
    is_first = os.environ.get("OMPI_COMM_WORLD_RANK", "0") == "0"
    if is_first:
        threading.Thread(target=stop_when_released, args=[folder / LIFELINE], daemon=True).start()
    with (folder / EVENTS).open("ab", buffering=0) as events:

        def emit(kind: str, values: Values) -> None:
            events.write(json.dumps([kind, values]).encode() + b"\n")

        try:
            result = execute(job, emit)
        except Error as error:
            if is_first or isinstance(error, RankFailure):
                emit("error", {"text": str(error), "bad_input": isinstance(error, InputError)})
            if isinstance(error, RankFailure):
                os._exit(1)  # mpirun then ends the other ranks.
        else:
            if is_first:
                emit("result", result)
