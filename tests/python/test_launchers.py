"""The command, and scripts under a launcher, with PyPI's MPI and with the system's."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

MPIRUNS = {"pypi": str(Path(sys.executable).with_name("mpirun")), "system": "/usr/bin/mpirun"}


def under(mpi, *words):
    options = ["-np", "2", "--oversubscribe", "--allow-run-as-root", "--bind-to", "none"]
    return subprocess.run([MPIRUNS[mpi], *options, *words], capture_output=True, text=True, timeout=120)


def ranks_have_talked():
    return json.loads(Path("out/summary.json").read_text())["measured"]["bytes_sent_per_step"] > 0


@pytest.mark.parametrize("mpi", MPIRUNS)
def test_the_command_starts_ranks_that_ignore_the_working_directorys_modules(command, config_file, mpi):
    Path("json.py").write_text("raise SystemExit('a file of the user is imported')")
    environment = os.environ | {"SHARDWISE_MPI": mpi}
    subprocess.run([command, "train", config_file, "--ranks", "2"], env=environment, check=True)
    assert ranks_have_talked()


@pytest.mark.parametrize("mpi", MPIRUNS)
def test_ranks_load_the_mpi_of_their_launcher(command, config_file, mpi):
    version = subprocess.check_output([MPIRUNS[mpi], "--version"], text=True).splitlines()[0].split()[-1]
    assert f"Open MPI v{version}" in under(mpi, command, "--version").stdout
    assert under(mpi, command, "train", config_file).returncode == 0
    assert ranks_have_talked()


def test_the_command_has_the_programs_exit_statuses(command, config_file):
    assert subprocess.run([command, "train", config_file, "--set", "max_stepz=1", "--ranks", "2"]).returncode == 2
    assert subprocess.run([command, "--version"], env=os.environ | {"SHARDWISE_MPI": "other"}).returncode == 2
    endless = [command, "train", config_file, "--set", "max_steps=1000000", "--ranks", "2"]
    with subprocess.Popen(endless, stdout=subprocess.PIPE, text=True) as run:
        next(line for line in run.stdout if line.startswith("step "))
        run.send_signal(signal.SIGINT)
        run.communicate(timeout=60)
    assert run.returncode == 75


def test_a_script_under_mpirun_trains_on_its_ranks_and_survives_errors(config, rows):
    script = f"""
import os, pathlib, shardwise
config, rows = {config}, {rows}
caught = []
for more, arguments in (({{"max_stepz": 1}}, {{}}), ({{}}, {{"ranks": 2}}), ({{}}, {{"on_log": lambda log: 1 / 0}})):
    try:
        shardwise.train(config, more, train_dataset=rows, **arguments)
    except Exception as error:
        caught.append(type(error).__name__)
result = shardwise.train(config, train_dataset=rows)
pathlib.Path(os.environ["OMPI_COMM_WORLD_RANK"]).write_text(f"{{caught}} {{result.step}} {{result.final.is_dir()}}")
"""
    done = under("pypi", sys.executable, "-c", script)
    assert done.returncode == 0, done.stderr
    assert Path("0").read_text() == "['InputError', 'InputError', 'ZeroDivisionError'] 6 True"
    assert Path("1").read_text() == "['InputError', 'InputError', 'Error'] 6 True"
    assert ranks_have_talked()
