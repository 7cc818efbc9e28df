"""However a call ends, nothing is lost and no rank is left running."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import shardwise

ENDLESS = {"max_steps": 1_000_000, "save_steps": 0, "logging_steps": 1}


def last_step():
    return json.loads(Path("out/metrics.jsonl").read_text().splitlines()[-1])["step"]


@pytest.fixture
def caller(config_file, ranks):
    """A script that trains, once it has made a step."""
    script = f"""
import signal, shardwise
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job would ignore it.
first = lambda log: log["step"] == 1 and print(flush=True)
shardwise.train({config_file!r}, {ENDLESS}, ranks={ranks}, quiet=True, on_log=first)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout.readline() == b"\n"
        yield process
        process.kill()


def have_ended(processes):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        _, alive = psutil.wait_procs(processes, timeout=0.1)
        with contextlib.suppress(psutil.NoSuchProcess):
            if all(process.status() == psutil.STATUS_ZOMBIE for process in alive):
                return True
    return False


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_callbacks_exception_saves_the_run_and_reaches_the_caller(config_file, ranks):
    def fail(log):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        shardwise.train(config_file, ENDLESS, ranks=ranks, on_log=fail)
    assert psutil.Process().children() == []
    length = {"max_steps": last_step() + 2}
    assert Path(f"out/checkpoint-{last_step()}").is_dir()
    resumed = shardwise.train(config_file, length)
    assert resumed.metrics == shardwise.train(config_file, length, {"output_dir": "undisturbed"}).metrics


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_ranks_save_and_end_when_the_caller_is_interrupted_or_killed(caller, number):
    descendants = psutil.Process(caller.pid).children(recursive=True)
    assert descendants
    os.killpg(caller.pid, number)  # as a terminal does
    assert caller.wait(60) == -number
    assert have_ended(descendants)
    assert Path(f"out/checkpoint-{last_step()}").is_dir()


@pytest.mark.parametrize(
    ("number", "error", "message"),
    [(signal.SIGKILL, shardwise.Error, "ended early"), (signal.SIGTERM, shardwise.Stopped, "goes on from there")],
)
def test_a_signal_to_one_rank_raises_an_error(config_file, number, error, message):
    def signal_a_rank(log):
        if log["step"] == 1:
            (mpirun,) = psutil.Process().children()
            mpirun.children()[-1].send_signal(number)

    with pytest.raises(error, match=message):
        shardwise.train(config_file, ENDLESS, ranks=2, on_log=signal_a_rank)
    assert psutil.Process().children() == []
