"""This process's handles on the native library."""

import atexit
import contextlib
import functools
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from shardwise import _installation
from shardwise._errors import Error, InputError

if TYPE_CHECKING:
    from shardwise import _core


class RankFailure(Error):
    """Other ranks may not know of this failure, so the job must end."""


def require_pytorch(needed_for: str, *packages: str) -> None:
    """Names the packages of the extra `torch` that are missing, or are of a version that it does not allow."""
    from packaging.requirements import Requirement

    for wanted in map(Requirement, metadata.requires("shardwise") or []):
        if wanted.name not in packages:
            continue
        try:
            found = metadata.version(wanted.name)
        except metadata.PackageNotFoundError:
            found = None
        if found is None or not wanted.specifier.contains(found, prereleases=True):
            raise InputError(
                f"{needed_for} needs {wanted.name}{wanted.specifier}, but {found or 'none'} is installed.\n"
                f"Run: pip install '{wanted.name}{wanted.specifier}'\nThe extra shardwise[torch] has all that it needs."
            )


def build_pretrained(request: str, folder: Path | None) -> object:
    require_pytorch("a model of the back end pytorch", "torch", "transformers")
    from shardwise._bridge.pretrained import Pretrained

    return Pretrained(request, folder)


@functools.cache
def bridge() -> "_core.Bridge":
    """It imports PyTorch only when a model needs it."""
    _installation.load()
    from shardwise import _core

    atexit.register(bridge.cache_clear)
    return _core.Bridge(build_pretrained)


@functools.cache
def trainer() -> "_core.Trainer":
    """A process can start MPI only once."""
    to_pytorch = bridge()
    from shardwise import _core

    atexit.register(trainer.cache_clear)
    return _core.Trainer(to_pytorch)


@contextlib.contextmanager
def with_own_errors() -> Iterator[None]:
    bridge()
    from shardwise import _core

    try:
        yield
    except _core.Failure as failure:
        message, bad_input, on_all_ranks = failure.args
        raise (RankFailure if not on_all_ranks else InputError if bad_input else Error)(message) from None
