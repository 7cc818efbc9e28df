"""W&B, MLflow and trackio, with their real clients. Nothing leaves this host."""

import contextlib
import json
import os
import signal
import socket
import sqlite3
import struct
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

SECRET = "0123456789abcdef0123456789abcdef01234567"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if condition():
                return
        time.sleep(0.02)
    pytest.fail("it did not happen in two minutes")


@pytest.fixture(autouse=True)
def local_services(monkeypatch, tmp_path):
    quiet = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_OFFLINE": "1"}
    for name, value in (
        quiet | {"WANDB_MODE": "offline", "WANDB_API_KEY": SECRET, "TRACKIO_DIR": str(tmp_path / "trackio")}
    ).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def mlflow_url(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=1",
        "--backend-store-uri=sqlite:///runs.db",
    ]
    environment = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(
        command, cwd=tmp_path_factory.mktemp("mlflow"), env=environment, start_new_session=True
    ) as server:
        try:
            wait_until(lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}/health"))
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def offline_rows(file):
    """A .wandb file is a LevelDB log of protocol buffers, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, message = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        at += -at % 32768 if -at % 32768 < 7 else 0
        _, length, kind = struct.unpack_from("<IHB", data, at)
        message, at = message + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            if items := Record.FromString(message).history.item:
                yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
            message = b""


@pytest.mark.parametrize("victims", ["the run", "its helpers too"])
def test_each_service_holds_every_step_once_after_a_kill_and_a_resume(
    cli, command, config_file, mlflow_url, monkeypatch, victims
):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_url)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", victims)
    client = mlflow.MlflowClient()
    experiment = client.create_experiment(victims)
    train = [
        "train",
        config_file,
        "--report_to",
        "wandb",
        "mlflow",
        "trackio",
        "--data.eval_fraction",
        "0.1",
        "--eval_steps",
        "50",
        "--save_steps",
        "100",
    ]
    with subprocess.Popen([command, *train, "--max_steps", "1000000"], stdout=subprocess.DEVNULL) as run:
        trainer = psutil.Process(run.pid)
        wait_until(lambda: Path("out/metrics.jsonl").read_text().count("\n") > 130)
        trainer.suspend()
        wait_until(
            lambda: any(one.data.metrics.get("global_step", 0) > 110 for one in client.search_runs([experiment]))
        )
        wait_until(lambda: 'unclosed": "' in Path("out/.wandb.jsonl").read_text())
        for victim in [trainer, *(trainer.children(recursive=True) if victims != "the run" else [])]:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
    steps = Path("out/metrics.jsonl").read_text().count("\n") + 60
    output = cli(*train, "--max_steps", str(steps))
    assert "resuming" in output and "warning" not in output

    log = [json.loads(line) for line in Path("out/metrics.jsonl").read_text().splitlines()]
    losses, evaluations = ([(line["step"], line[key]) for line in log if key in line] for key in ("loss", "eval_loss"))
    assert len(losses) == steps

    [record] = client.search_runs([experiment])
    assert record.info.status == "FINISHED" and record.data.params["optimizer.params.lr"] == "0.01"
    for key, expected in (("loss", losses), ("eval_loss", evaluations)):
        assert sorted((one.step, one.value) for one in client.get_metric_history(record.info.run_id, key)) == expected

    files = sorted(Path("out/wandb").glob("offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    rows = [row for file in files for row in offline_rows(file)]
    assert [(row["_step"], row["train/loss"]) for row in rows] == losses
    assert [(row["_step"], row["eval/loss"]) for row in rows if "eval/loss" in row] == evaluations

    with contextlib.closing(sqlite3.connect("trackio/shardwise.db")) as database:
        assert [step for (step,) in database.execute("select step from metrics order by step")] == list(
            range(1, steps + 1)
        )
    assert not any(SECRET.encode() in file.read_bytes() for file in Path("out").rglob("*") if file.is_file())


def test_a_missing_client_is_refused_and_a_failing_one_costs_no_step(cli, config_file, monkeypatch):
    Path("fake").mkdir()
    monkeypatch.setenv("PYTHONPATH", "fake")
    Path("fake/wandb.py").write_text("raise ModuleNotFoundError(name='wandb')")
    assert "pip install wandb" in cli("train", config_file, "--report_to", "wandb", status=2)
    assert not Path("out/metrics.jsonl").exists()

    # It stalls until the run is over, and then fails.
    Path("fake/wandb.py").write_text(f"""import os, time
def init(**_):
    while not os.path.exists("out/final"): time.sleep(0.05)
    raise OSError("https://me:password@host refuses {SECRET}")""")
    output = cli("train", config_file, "--wandb.enabled", "--max_steps", "2000", "--logging_steps", "1000")
    assert "Trained 2,000 steps" in output and "refuses ***" in output and "password" not in output
