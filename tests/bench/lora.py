#!/usr/bin/env python3
"""What LoRA and QLoRA cost: a step's time against a full one, and a model of Llama 8B's shape against its plan.

It needs psutil. `large` writes 32 GB of temporary files.
"""

import argparse
import json
import os
import random
import struct
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from contenders import SHAPES, Contenders, Shape
from harness import CONFIGS, PROGRAM, Config, describe_machine, has_bf16, print_table
from race import race

GIB = 1 << 30
MODELS = [*SHAPES.values(), Shape("4 blocks of Llama 1B", "llama", 4, 2048, 8192, 32, 8, 49152)]
TUNINGS: dict[str, Config] = {"full": {}, "LoRA": {"lora.r": 16}, "QLoRA": {"lora.r": 16, "quantization": "nf4"}}


def speed(precision: str, steps: int) -> None:
    rows = []
    for shape in MODELS:
        common = {"bf16.enabled": precision == "bf16", "gradient_accumulation_steps": 1}
        with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
            contenders = Contenders(Path(folder))
            racers = [running.enter_context(contenders.shardwise(shape, common | own)) for own in TUNINGS.values()]
            full, *tuned = race(dict.fromkeys(racers, steps))
            rss = " / ".join(str(racer.peak_rss_bytes() >> 20) for racer in racers)
        rows.append([shape.name, *(f"{full / one:.2f}x" for one in tuned), rss])
    print_table(
        [f"model, in {precision}", "LoRA's step time", "QLoRA's step time", "peak RSS in full / LoRA / QLoRA, MiB"],
        rows,
    )


def llama_shapes(config: Config) -> dict[str, list[int]]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {"input_layernorm": [width], "post_attention_layernorm": [width], "mlp.down_proj": [width, inner]}
    block |= {f"mlp.{name}_proj": [inner, width] for name in ("gate", "up")}
    block |= {f"self_attn.{name}_proj": [width if name in "qo" else keys, width] for name in "qkvo"}
    shapes = {name: [config["vocab_size"], width] for name in ("model.embed_tokens", "lm_head")} | {
        "model.norm": [width]
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in block.items()}
    return shapes


def write_random_llama(folder: Path, config: Config) -> None:
    """In bf16, which is the upper half of a float. Matrices are drawn from a pool of numbers, and norms are 1."""
    draw = random.Random(0)
    pool = b"".join(struct.pack("<f", draw.gauss(0, 0.02))[2:] for _ in range(1 << 22))
    shapes = llama_shapes(config)
    header: dict[str, Any] = {}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * shape[0] * (shape[1] if len(shape) > 1 else 1)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in header.values():
            left = entry["data_offsets"][1] - entry["data_offsets"][0]
            while left > 0:
                drawn = pool[2 * draw.randrange(1 << 20) :] if len(entry["shape"]) > 1 else b"\x80\x3f" * (left // 2)
                left -= file.write(drawn[:left])


def time_and_peak_rss(*arguments: str | Path) -> tuple[float, int]:
    start = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen([PROGRAM, *arguments], stdout=subprocess.DEVNULL).pid, 0)
    if status != 0:
        raise SystemExit(f"shardwise {arguments[0]} failed")
    return time.monotonic() - start, usage.ru_maxrss << 10


def large(steps: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_random_llama(folder / "base", json.loads((CONFIGS / "benchmarks/llama_8b.json").read_text())["model"])
        (folder / "ids.bin").write_bytes(struct.pack("<65H", *random.Random(0).choices(range(50000), k=65)))
        config = {
            "model": {"from": str(folder / "base")},
            "data": {"train": str(folder / "ids.bin"), "sequence_length": 64, "cache_dir": name},
            "train_batch_size": 1,
            "bf16": {"enabled": True},
            "max_steps": steps,
            "device": "cpu",
            "output_dir": str(folder / "run"),
        }
        (folder / "run.json").write_text(json.dumps(config))
        seconds, rss = time_and_peak_rss("train", folder / "run.json", CONFIGS / "tuning/qlora.json")
        plan = json.loads((folder / "run/summary.json").read_text())["plan"]
        lines = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
        planned, step_seconds = plan["device_bytes"] + plan["host_bytes"], [64 / line["tokens_per_s"] for line in lines]
        merge_seconds, merge_rss = time_and_peak_rss("export", "--merge", folder / "run/final", folder / "merged")
    rows = [
        ["both arenas, as planned", f"{planned / GIB:.2f} GiB"],
        ["peak RSS", f"{rss / GIB:.2f} GiB, {rss / planned:.3f} of the plan"],
        ["losses on one row, again and again", ", ".join(f"{line['loss']:.2f}" for line in lines)],
        ["a step", f"{min(step_seconds):.0f} s"],
        ["all but the steps: hashing, quantising and saving", f"{seconds - sum(step_seconds):.0f} s"],
        ["`export --merge`", f"{merge_seconds:.0f} s in {merge_rss >> 20} MiB"],
    ]
    print_table(["QLoRA of Llama 8B's shape", "figure"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=("speed", "large"))
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="bf16" if has_bf16() else "fp32")
    parser.add_argument("--steps", type=int, default=3, help="of each kind, which take turns")
    arguments = parser.parse_args()
    print(describe_machine())
    if arguments.section == "speed":
        speed(arguments.precision, arguments.steps)
    else:
        large(steps=3)


if __name__ == "__main__":
    main()
