"""Runs a job's ranks as child processes, and passes on their events.

The calling process, which may be a notebook's, never loads MPI or CUDA. It survives a rank's crash, gets all memory
back at the end, and can start another job on any number of ranks.
"""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from shardwise import _installation
from shardwise._errors import Error, InputError
from shardwise._rank import EVENTS, JOB, LIFELINE, Emit, Job, Values

POLL_S = 0.05


def command_for(folder: Path, ranks: int) -> list[str]:
    rank = _installation.python_command("shardwise._rank", [str(folder)])
    if ranks == 1:
        return rank
    options = ["-np", str(ranks), "--bind-to", "none", "--oversubscribe", "--allow-run-as-root"]
    return [_installation.mpirun(), *options, *rank]


class Ranks:
    """The processes of one job. Closing `stack` ends any that are left."""

    def __init__(self, job: Job, ranks: int, folder: Path, stack: contextlib.ExitStack) -> None:
        (folder / JOB).write_text(json.dumps(dataclasses.asdict(job)), "utf-8")
        os.mkfifo(folder / LIFELINE)
        self.lifeline = stack.enter_context((folder / LIFELINE).open("r+b", buffering=0))
        self.event_file = stack.enter_context((folder / EVENTS).open("w+b"))
        output = stack.enter_context((folder / "output").open("wb"))
        self.output = stack.enter_context((folder / "output").open(encoding="utf-8", errors="replace", newline=""))
        self.unfinished_line = b""
        # A training rank would catch SIGTERM. mpirun must catch it, to kill its ranks.
        self.end_signal = signal.SIGKILL if ranks == 1 else signal.SIGTERM
        mpi = "system" if _installation.uses_system_mpi() else "pypi"
        command = command_for(folder, ranks)
        try:
            # In a session of its own, mpirun does not get the terminal's Ctrl-C, on which it would kill the ranks.
            self.process = subprocess.Popen(
                command,
                env={**os.environ, "SHARDWISE_MPI": mpi, "SHARDWISE_SUPERVISED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise InputError(f"several ranks need Open MPI, but there is no {command[0]} on the PATH.") from None
        stack.callback(self.end)

    def events(self) -> Iterator[tuple[str, Values]]:
        """Yields events until the ranks have ended. What they print themselves, such as a download's progress, is an
        event too."""
        while True:
            has_ended = self.process.poll() is not None
            if text := self.output.read():
                yield "output", {"text": text}
            *lines, self.unfinished_line = (self.unfinished_line + self.event_file.read()).split(b"\n")
            yield from map(json.loads, lines)
            if has_ended:
                return
            time.sleep(POLL_S)

    def save_and_stop(self) -> None:
        self.lifeline.write(b".")
        self.process.wait()

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError):  # The group may also hold a download that a rank has started.
            os.killpg(self.process.pid, self.end_signal)
        self.process.wait()


def run_on_ranks(job: Job, ranks: int, folder: Path, emit: Emit) -> Values:
    """After Ctrl-C, or an exception from `emit`, the ranks save and stop before that exception goes on. A second Ctrl-C
    ends them at once."""
    endings: dict[str, Values] = {}
    with contextlib.ExitStack() as stack:
        running = Ranks(job, ranks, folder, stack)
        try:
            for kind, values in running.events():
                if kind in ("result", "error"):
                    endings.setdefault(kind, values)
                else:
                    emit(kind, values)
        except BaseException:
            if job.call == "train" and running.process.poll() is None:
                print("Stopping after this step, to save. Interrupt again to quit at once.", file=sys.stderr)
                running.save_and_stop()
            raise
    if error := endings.get("error"):
        raise (InputError if error["bad_input"] else Error)(error["text"])
    if "result" not in endings:
        status = running.process.returncode
        hint = " The system kills a process in that way when memory runs out." if status in (-9, 128 + 9) else ""
        raise Error(f"the ranks have ended early, with status {status}.{hint}")
    return endings["result"]
