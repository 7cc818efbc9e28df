"""The types of python/core.cpp."""

from collections.abc import Callable, Sequence
from typing import Any

_Values = dict[str, Any]
_Emit = Callable[[str, _Values], None]

class Failure(RuntimeError):
    args: tuple[str, bool, bool]  # the message, whether the input is at fault, and whether all ranks raise it

class Trainer:
    def train(self, files: Sequence[str], emit: _Emit, /) -> _Values: ...
    def evaluate(self, files: Sequence[str], emit: _Emit, /) -> _Values: ...

def plan(files: Sequence[str], ranks: int, hardware: str, evaluation: bool, host_bytes: int | None) -> _Values: ...
def run_command_line(arguments: Sequence[str], mpirun: str, command: Sequence[str], /) -> int: ...
