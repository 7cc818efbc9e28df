"""These tests run under mpirun on two ranks, which both make every call. So PyTorch is imported only once."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import transformers

from shardwise._engine import failing_together, gather

transformers.logging.disable_progress_bar()
torch.set_num_threads(1)


def pytest_exception_interact(node, report):
    """After a failure on one rank alone, the other would wait for it."""
    if node.config.option.maxfail == 1:
        print(report.nodeid, report.longreprtext, sep="\n", flush=True)
        os._exit(1)


class Ranks:
    def __init__(self, name):
        names = gather(name)
        self.folder, self.rank, self.count = Path(names[0]), names.index(name), len(names)

    def once(self, work):
        """Runs `work` on the first rank, between two barriers."""
        gather(None)
        with failing_together():
            if self.rank == 0:
                work()


@pytest.fixture(autouse=True)
def ranks(in_a_fresh_folder, monkeypatch):
    """Both ranks work in one fresh folder."""
    name = tempfile.mkdtemp()
    shared = Ranks(name)
    assert shared.count == 2, "run these tests as tests/wheel.sh does"
    monkeypatch.chdir(shared.folder)
    yield shared
    gather(None)
    shutil.rmtree(name)
