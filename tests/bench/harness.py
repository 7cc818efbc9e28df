"""What the benchmarks share: running shardwise on GPT-2 shapes, and printing a table."""

import json
import os
import platform
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

PROGRAM = Path(__file__).resolve().parents[2] / "build/shardwise"
CONFIGS = PROGRAM.parents[1] / "configs"
RANKS = 2
VOCABULARY = 50257
MIB = 1 << 20
ENVIRONMENT = {**os.environ, "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

Config = dict[str, Any]
Rows = list[list[str]]

# GPT-2 124M without dropout, as a fresh model has none.
GPT2: Config = {
    "model": {"model_type": "gpt2"},
    "data": {"sequence_length": 1024},
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
    "zero_optimization": {"stage": 3},
    "device": "cpu",
}


@dataclass
class Measurement:
    tokens_per_s: float
    peak_rss_bytes: int
    plan: Config = field(default_factory=dict)
    step_speeds: list[float] = field(default_factory=list)
    measured: Config = field(default_factory=dict)


def output_of(command: Sequence[str | Path]) -> str:
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def launch(ranks: int, program: str | Path = PROGRAM) -> list[str | Path]:
    """For 0 there is no launcher."""
    return ["mpirun", "-np", str(ranks), "--oversubscribe", "--bind-to", "none", program] if ranks else [program]


def launch_as_hosts(ranks: int, per_host: int) -> list[str | Path]:
    """The ranks route their collectives as if they lay on hosts of that size."""
    script = f'SHARDWISE_HOST_ID=$((OMPI_COMM_WORLD_RANK / {per_host})) exec "$0" "$@"'
    return [*launch(ranks, "sh"), "-c", script, PROGRAM]


def assignments(settings: dict[str, Any]) -> list[str]:
    return [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]


def shardwise(command: str, config: Config, *arguments: str, ranks: int = RANKS) -> str:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(config, file)
        file.flush()
        return output_of([*launch(ranks), command, file.name, *arguments])


def run_on_noise(command: str, arguments: Sequence[str | Path], ranks: int, steps: int) -> Measurement:
    """Trains or evaluates on random tokens. A training speed is the median of `steps` steps after the first."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = {f"data.{command}": "random", "data.max_eval_samples": 4 * steps, "output_dir": name}
        own = assignments({**data, "max_steps": steps + 1, "save_dtype": "bf16"})
        output_of([*launch(ranks), command, "--set=save_steps=0", *arguments, *own])
        summary = json.loads((folder / ("summary.json" if command == "train" else "eval.json")).read_text())
        measured = summary["measured"]
        speeds = [measured["tokens_per_s"]]
        if command == "train":
            lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
            if any(line.get("skipped") for line in lines):
                raise SystemExit("a step was skipped, so the run did less work than it should")
            speeds = [line["tokens_per_s"] for line in lines[1:]]
        return Measurement(statistics.median(speeds), measured["peak_rss_bytes"], summary["plan"], speeds, measured)


def measure(command: str, settings: dict[str, Any], steps: int, ranks: int = RANKS) -> Measurement:
    """GPT-2 124M, unless the settings say otherwise."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(GPT2, file)
        file.flush()
        return run_on_noise(command, [file.name, *assignments(settings)], ranks, steps)


def has_bf16() -> bool:
    plan = json.loads(shardwise("plan", GPT2, "--json", "--set=bf16.enabled=auto", ranks=1))
    return bool(plan["config"]["bf16"]["enabled"])


@contextmanager
def only_avx2() -> Iterator[None]:
    """Holds shardwise and PyTorch to the instructions that most laptops have. Without this, MKL's fp32 would be at a
    disadvantage on AMD's cores, where it does not use AVX-512."""
    limits = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    with mock.patch.dict(ENVIRONMENT, limits):
        yield


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    threads = len(os.sched_getaffinity(0))
    return f"{name}, {threads} hardware threads, {'with' if has_bf16() else 'no'} bf16 instructions"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)


@contextmanager
def printed_table(header: Sequence[str]) -> Iterator[Rows]:
    """Prints the rows that it has been given by the end, even if that is a failure."""
    rows: Rows = []
    try:
        yield rows
    finally:
        print_table(header, rows)
