"""Times programs against each other on a machine whose speed drifts.

They take turns of a quarter of a second, and only the one whose turn it is runs. So each has all cores and caches to
itself, and all see the same minutes. A program marks its progress with lines that start with "step ", and the end
of its start-up with any other.
"""

import contextlib
import os
import selectors
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Self

import psutil
from harness import ENVIRONMENT

TURN_S = 0.25

Command = Sequence[str | Path]


class Program:
    """One command. Its clock goes only while it runs."""

    def __init__(self, command: Command, environment: Mapping[str, str]) -> None:
        self.process = subprocess.Popen(
            command,
            env={**ENVIRONMENT, **environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert self.process.stdout is not None
        self.pipe = self.process.stdout.fileno()
        self.workers: list[psutil.Process] = []  # known after the first step
        self.output = b""
        self.steps: list[list[str]] = []  # the words of their lines
        self.seconds = 0.0  # in this race
        self.step_began = 0.0  # on that clock
        self.step_s = 0.0  # of the latest step

    def read(self, now: float) -> None:
        more = os.read(self.pipe, 1 << 16)
        if not more:
            raise SystemExit(f"{self.process.args!r} ended early:\n{self.output.decode(errors='replace')}")
        lines = (self.output.rpartition(b"\n")[2] + more).split(b"\n")[:-1]
        if steps := [line.decode().split() for line in lines if line.startswith(b"step ")]:
            self.steps += steps
            self.step_s = (now - self.step_began) / len(steps)
        if lines:
            self.step_began = now
        self.output += more
        if b"skipped" in more:
            raise SystemExit(f"{self.process.args!r} skipped a step, and so did less work than it should")
        if self.steps and not self.workers:
            own = psutil.Process(self.process.pid)
            self.workers = own.children() or [own]  # a launcher only waits, and may go on

    def pause(self) -> None:
        for worker in self.workers:
            worker.suspend()

    def resume(self) -> None:
        for worker in self.workers:
            worker.resume()

    def end(self) -> None:
        own = psutil.Process(self.process.pid)
        for process in own.children(recursive=True) or [own]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.terminate()
        self.process.communicate()


class Racer:
    """Commands that run side by side. Entering starts them, and runs their first step.

    Each does `work` in a step, or with 0 what the first word after "step" says.
    """

    def __init__(self, commands: Sequence[Command], work: float, environment: Mapping[str, str] | None = None) -> None:
        self.commands, self.work, self.environment = commands, work, environment or {}
        self.programs: list[Program] = []
        self.goals: dict[Program, int] = {}  # of those that have yet to get there

    def __enter__(self) -> Self:
        self.programs = [Program(command, self.environment) for command in self.commands]
        try:
            self.aim(1)
            while self.goals:
                self.take_turn()
        except BaseException:
            self.end()
            raise
        self.work = self.work or float(self.programs[0].steps[0][1])
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.end()

    def end(self) -> None:
        for program in self.programs:
            program.end()

    def aim(self, steps: int) -> None:
        self.goals = {program: len(program.steps) + steps for program in self.programs}
        for program in self.programs:
            program.seconds = program.step_began = 0

    def take_turn(self) -> None:
        with selectors.DefaultSelector() as running:
            for program in self.goals:
                running.register(program.pipe, selectors.EVENT_READ, program)
                program.resume()
            start = time.perf_counter()

            def stop(program: Program) -> None:
                program.pause()
                program.seconds += time.perf_counter() - start
                running.unregister(program.pipe)

            while self.goals and (left := start + TURN_S - time.perf_counter()) > 0:
                for key, _ in running.select(left):
                    key.data.read(key.data.seconds + time.perf_counter() - start)
                    if len(key.data.steps) >= self.goals[key.data]:
                        stop(key.data)
                        del self.goals[key.data]
            for program in self.goals:
                stop(program)

    def peak_rss_bytes(self) -> int:
        """Of the largest process."""
        texts = [Path(f"/proc/{worker.pid}/status").read_text() for one in self.programs for worker in one.workers]
        return max(1024 * int(text.partition("VmHWM:")[2].split()[0]) for text in texts)


def race(steps: Mapping[Racer, int]) -> list[float]:
    """Each racer's work a second over so many steps. Turns are shared out so that all end at about the same time."""
    before = {program: len(program.steps) for racer in steps for program in racer.programs}
    for racer, count in steps.items():
        racer.aim(count)

    def progress(racer: Racer) -> float:
        program = next(iter(racer.goals))
        return program.seconds / (program.step_s * steps[racer])

    while unfinished := [racer for racer in steps if racer.goals]:
        min(unfinished, key=progress).take_turn()
    return [
        sum(racer.work * (len(program.steps) - before[program]) / program.seconds for program in racer.programs)
        for racer in steps
    ]
