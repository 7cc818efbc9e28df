"""Deals a loader's batches out to the ranks."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

LOADER_OPTIONS = (
    "collate_fn",
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


def distributed_sampler(loader: object) -> DistributedSampler | None:
    samplers = (getattr(getattr(loader, "batch_sampler", None), "sampler", None), getattr(loader, "sampler", None))
    return next((sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None)


def begun_with_seed(items: Iterable[Any], seed: int) -> Iterator[Any]:
    """A shuffling sampler draws its seed from PyTorch's generator at its first item, and all ranks need the same."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        iterator = iter(items)
        first = list(itertools.islice(iterator, 1))
    return itertools.chain(first, iterator)


def own_batches(loader: Any, rank: int, ranks: int, skipped: int, seed: int) -> Iterator[Any]:
    """Every `ranks`-th batch, after the first `skipped` of all ranks. A DataLoader loads no others."""
    if type(loader) is not DataLoader or loader.batch_sampler is None or isinstance(loader.dataset, IterableDataset):
        return itertools.islice(begun_with_seed(loader, seed), skipped + rank, None, ranks)
    if loader.generator is not None:
        loader.generator.manual_seed(seed)
    indices = itertools.islice(begun_with_seed(loader.batch_sampler, seed), skipped + rank, None, ranks)
    options = {name: getattr(loader, name) for name in LOADER_OPTIONS}
    workers_seed = torch.Generator().manual_seed(seed + 1 + rank)
    own: Iterable[Any] = DataLoader(loader.dataset, batch_sampler=list(indices), generator=workers_seed, **options)
    return iter(own)
