"""Trains one workload with shardwise and then with compiled PyTorch, and prints both speeds.

Both repeat one batch. PyTorch starts from the weights that shardwise ends with, so its first loss must be shardwise's
last: that shows that the two do the same work, and checks a real model's shape against transformers.
"""

import argparse
import importlib.util
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

NO_TARGET = -100
WARM_UP_STEPS = 3
SKIPPED_STATUS = 77

Row = dict[str, list[int]]


def draw_rows(count: int, length: int, vocabulary: int, chats: bool) -> list[Row]:
    """Ids are as unequally frequent as words, so a few steps lower the loss. A chat's prompt has no targets."""
    draws = random.Random(0)
    rows = []
    for _ in range(count):
        tokens = draws.randint(length // 8, length) if chats else length
        ids = [int(vocabulary ** draws.random()) - 1 for _ in range(tokens + 1)]
        prompt = draws.randint(tokens // 4, 3 * tokens // 4) if chats else 0
        rows.append({"input_ids": ids, "labels": [NO_TARGET] * prompt + ids[prompt:]})
    return rows


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def train(command: list[str], rows: list[Row], steps: int, folder: Path) -> tuple[float, float]:
    """Returns shardwise's tokens a second, and the loss of its final weights."""
    file = folder / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"data.train": file, "data.eval": file, "output_dir": folder, "max_steps": WARM_UP_STEPS + steps}
    output_of([*command, *(f"--set={key}={value}" for key, value in settings.items())])
    *lines, evaluation = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    if any(line.get("skipped") for line in lines[WARM_UP_STEPS:]):
        raise SystemExit("shardwise skipped a step, and so did less work than it should")
    return statistics.median(line["tokens_per_s"] for line in lines[WARM_UP_STEPS:]), evaluation["eval_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rows", choices=["full", "chats"], default="full")
    parser.add_argument("--steps", type=int, default=10, help="that are timed")
    parser.add_argument("--peer-device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("program")
    parser.add_argument("workload", nargs=argparse.REMAINDER, help="shardwise's configs and --set arguments")
    arguments = parser.parse_args()
    workload = [*arguments.workload, "--set=device=cuda"]
    config = json.loads(output_of([arguments.program, "plan", *workload, "--json"]))["config"]
    length, vocabulary = config["data"]["sequence_length"], config["model"]["vocab_size"]
    rows = draw_rows(config["train_batch_size"], length, vocabulary, arguments.rows == "chats")
    tokens = sum(len(row["input_ids"]) - 1 for row in rows)
    print(f"{len(rows)} rows, {tokens:,} tokens a step, in {'bf16' if config['bf16']['enabled'] else 'fp16'}")

    with tempfile.TemporaryDirectory() as name:
        speed, loss = train([arguments.program, "train", *workload], rows, arguments.steps, Path(name))
        print(f"shardwise: {speed:,.0f} tokens/s, loss {loss:.4f}")
        if missing := [package for package in ("torch", "transformers") if not importlib.util.find_spec(package)]:
            print(f"Skipped the peer: this Python lacks {' and '.join(missing)}.")
            sys.exit(SKIPPED_STATUS)
        from race_peer import Peer

        peer = Peer(Path(name) / "final", rows, config, arguments.peer_device)
        peer_loss = peer.step().item()
        peer_speed = tokens / peer.seconds_a_step(WARM_UP_STEPS, arguments.steps)
    print(f"{peer.description}: {peer_speed:,.0f} tokens/s, loss {peer_loss:.4f}")
    print(f"shardwise over PyTorch: {speed / peer_speed:.2f}x")
    if not abs(loss - peer_loss) < 0.01 * peer_loss:
        raise SystemExit("the two losses differ by more than 1%, so the two did not do the same work")


if __name__ == "__main__":
    main()
