"""Sharded data-parallel training.

>>> import shardwise
>>> result = shardwise.train("smollm2_finetune", {"max_steps": 100}, train_dataset=rows, ranks=2)
>>> result.metrics, result.final
"""

from importlib.metadata import version

from shardwise._calls import Plan, Result, evaluate, plan, train
from shardwise._engine import Engine, initialize
from shardwise._errors import Error, InputError, RunWarning, Stopped

__version__ = version("shardwise")
__all__ = [
    "Engine",
    "Error",
    "InputError",
    "Plan",
    "Result",
    "RunWarning",
    "Stopped",
    "evaluate",
    "initialize",
    "plan",
    "train",
]
