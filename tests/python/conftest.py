"""A tiny run, for the tests of the installed package. tests/wheel.sh runs them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def config():
    return {
        "model": {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 32, "vocab_size": 257},
        "train_batch_size": 4,
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"params": {"lr": 1e-2}},
        "zero_optimization": {"stage": 3},
        "reproducible": True,
        "max_steps": 6,
        "logging_steps": 2,
        "output_dir": "out",
    }


@pytest.fixture
def rows():
    return [{"prompt": f"{a}+{b}=", "completion": str(a + b)} for a in range(6) for b in range(6)]


@pytest.fixture
def config_file(config, rows):
    """The same run, as files for the command line."""
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("run.json").write_text(json.dumps(config | {"data": {"train": "rows.jsonl"}}))
    return "run.json"


@pytest.fixture
def command():
    return str(Path(sys.executable).with_name("shardwise"))


@pytest.fixture
def cli(command):
    """Runs the command, checks its status, and returns all that it has printed."""

    def run(*arguments, status=0):
        done = subprocess.run([command, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=200)
        assert done.returncode == status, done.stdout.decode()
        return done.stdout.decode()

    return run
