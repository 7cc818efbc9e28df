"""Trains one workload with shardwise, or then with compiled PyTorch, and prints the speeds.

Both repeat one batch. PyTorch starts from the weights that shardwise ends with, so its first loss must be shardwise's
last: that shows that the two do the same work, and checks a real model's shape against transformers.
"""

import argparse
import json
import random
import statistics
import subprocess
from pathlib import Path

NO_TARGET = -100
WARM_UP_STEPS = 3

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


def tokens_of(rows: list[Row]) -> int:
    return sum(len(row["input_ids"]) - 1 for row in rows)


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
    settings["data.eval_overlap"] = "keep"  # the loss only shows that both sides have trained alike
    output = output_of([*command, *(f"--set={key}={value}" for key, value in settings.items())])
    print(*(line for line in output.splitlines(keepends=True) if line.startswith("warning: ")), sep="", end="")
    *lines, evaluation = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    if any(line.get("skipped") for line in lines[WARM_UP_STEPS:]):
        raise SystemExit("shardwise skipped a step, and so did less work than it should")
    return statistics.median(line["tokens_per_s"] for line in lines[WARM_UP_STEPS:]), evaluation["eval_loss"]


def run_shardwise(arguments: argparse.Namespace) -> None:
    config = json.loads(output_of([arguments.program, "plan", *arguments.workload, "--json"]))["config"]
    length, vocabulary = config["data"]["sequence_length"], config["model"]["vocab_size"]
    rows = draw_rows(config["train_batch_size"], length, vocabulary, arguments.rows == "chats")
    print(f"{len(rows)} rows, {tokens_of(rows):,} tokens a step, in {'bf16' if config['bf16']['enabled'] else 'fp16'}")
    arguments.folder.mkdir(exist_ok=True)
    speed, loss = train([arguments.program, "train", *arguments.workload], rows, arguments.steps, arguments.folder)
    print(f"shardwise: {speed:,.0f} tokens/s, loss {loss:.4f}")
    result = {"config": config, "rows": rows, "steps": arguments.steps, "speed": speed, "loss": loss}
    (arguments.folder / "race.json").write_text(json.dumps(result))


def run_pytorch(arguments: argparse.Namespace) -> None:
    from race_peer import Peer

    ours = json.loads((arguments.folder / "race.json").read_text())
    peer = Peer(arguments.folder / "final", ours["rows"], ours["config"], arguments.device)
    loss = peer.step().item()
    speed = tokens_of(ours["rows"]) / peer.seconds_a_step(WARM_UP_STEPS, ours["steps"])
    print(f"{peer.description}: {speed:,.0f} tokens/s, loss {loss:.4f}")
    print(f"shardwise over PyTorch: {ours['speed'] / speed:.2f}x")
    if not abs(ours["loss"] - loss) < 0.01 * loss:
        raise SystemExit(f"shardwise's loss of {ours['loss']:.4f} is over 1% off, so the two did not do the same work")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="in which shardwise leaves its weights and figures for PyTorch")
    sides = parser.add_subparsers(required=True)
    ours = sides.add_parser("shardwise", allow_abbrev=False)
    ours.add_argument("--rows", choices=["full", "chats"], default="full")
    ours.add_argument("--steps", type=int, default=10, help="that are timed")
    ours.add_argument("program")
    ours.add_argument("workload", nargs=argparse.REMAINDER, help="shardwise's configs and --set arguments")
    ours.set_defaults(run=run_shardwise)
    theirs = sides.add_parser("pytorch")
    theirs.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    theirs.set_defaults(run=run_pytorch)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
