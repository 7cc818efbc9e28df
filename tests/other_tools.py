#!/usr/bin/env python3
"""Has other tools read what build/shardwise writes and write what it reads, and tries examples/squad.py.

It needs .ci/requirements.txt.
"""

import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
from jsonschema import Draft7Validator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import BertWordPieceTokenizer

ROOT = Path(__file__).resolve().parents[1]
os.environ["SHARDWISE_PYTHON"] = sys.executable  # it has pyarrow


def run(*words: str | Path, check: bool = True) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(words, cwd=ROOT / "tests/fixtures", check=check, capture_output=True, text=True)


def lines_of(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


class OtherTools(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def shardwise(self, command: str, config: str, *settings: str) -> None:
        own = [f"output_dir={self.folder}/run", "device=cpu", f"data.cache_dir={self.folder}/cache"]
        run(ROOT / "build/shardwise", command, config, *(f"--set={setting}" for setting in (*own, *settings)))

    def test_tensorboard_reads_the_losses_of_a_resumed_run(self) -> None:
        settings = ["tensorboard.enabled=true", f"tensorboard.output_path={self.folder}", "save_steps=3"]
        self.shardwise("train", "tied/config.json", *settings, "max_steps=5")
        for name in ("final", "checkpoint-5"):
            shutil.rmtree(self.folder / "run" / name)
        self.shardwise("train", "tied/config.json", *settings)
        events = EventAccumulator(str(self.folder / "DeepSpeedJobName")).Reload()
        for key, tag, count in (("loss", "Train/Samples/train_loss", 8), ("eval_loss", "Eval/Samples/eval_loss", 2)):
            lines = [line for line in lines_of(self.folder / "run/metrics.jsonl") if key in line]
            expected = [(12 * line["step"], *struct.unpack("f", struct.pack("f", line[key]))) for line in lines]
            self.assertEqual(len(expected), count)
            self.assertEqual([(event.step, event.value) for event in events.Scalars(tag)], expected)

    def write_tables(self) -> list[Path]:
        """The rows of a fixture, many times over, in each way that pyarrow stores them."""
        rows = [{"labels": None} | row for row in lines_of(ROOT / "tests/fixtures/rows/train.jsonl")]
        table = pyarrow.Table.from_pylist(rows * 9)
        paths = [self.folder / name for name in ("rows.parquet", "file.arrow", "saved/data-0.arrow")]
        paths[2].parent.mkdir()
        (paths[2].parent / "state.json").write_text(json.dumps({"_data_files": [{"filename": paths[2].name}]}))
        pyarrow.parquet.write_table(table, paths[0], row_group_size=150, write_page_checksum=True)
        for path, new in zip(paths[1:], (pyarrow.ipc.new_file, pyarrow.ipc.new_stream), strict=True):
            with new(path, table.schema) as writer:
                writer.write_table(table, max_chunksize=30)
        return paths

    def test_parquet_and_arrow_give_the_losses_of_json_lines(self) -> None:
        def losses(path: Path) -> list[float]:
            self.shardwise("train", "rows/config.json", f"data.train={path}")
            lines = lines_of(self.folder / "run/metrics.jsonl")
            shutil.rmtree(self.folder / "run")
            return [line["loss"] for line in lines if "loss" in line]

        expected = losses(Path("rows/train.jsonl"))
        parquet, arrow, stream = self.write_tables()
        for path in (parquet, arrow, stream.parent):
            self.assertEqual(losses(path), expected, path)
        with mock.patch.dict(os.environ, SHARDWISE_PYTHON="false"):
            self.assertEqual(losses(parquet), expected)  # from the cache
            shutil.rmtree(self.folder / "cache")
            with self.assertRaises(subprocess.CalledProcessError) as refusal:
                losses(parquet)
        self.assertIn("pip install pyarrow", refusal.exception.stderr)

    def test_calls_give_the_same_tokens_from_parquet_as_from_json_lines(self) -> None:
        def row(arguments: dict[str, Any]) -> dict[str, Any]:
            call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
            turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
            return {"messages": turns, "tools": [{"name": "f", "parameters": dict.fromkeys(arguments, "any")}]}

        rows = [row({"city": "Oslo"}), row({"a": 1, "b": 2})]
        (self.folder / "rows.jsonl").write_text("".join(json.dumps(one) + "\n" for one in rows))
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), self.folder / "rows.parquet")
        for kind in ("jsonl", "parquet"):
            options = ["--tokenizer=bytes", "--chat-template=chatml", f"--output={self.folder}/from-{kind}.jsonl"]
            run(ROOT / "build/shardwise", "tokenize", *options, self.folder / f"rows.{kind}")
        expected = lines_of(self.folder / "from-jsonl.jsonl")
        self.assertIn(b'{"a": 1, "b": 2}', bytes(label for label in expected[1]["labels"] if 0 <= label < 256))
        self.assertEqual(lines_of(self.folder / "from-parquet.jsonl"), expected)

    def test_large_parquet_cells_are_read_a_few_at_a_time(self) -> None:
        source = pyarrow.DictionaryArray.from_arrays([0] * 130, [b"x" * (12 << 20)])
        table = pyarrow.table({"input_ids": [[1, 2, 3]] * 130, "source": source})
        pyarrow.parquet.write_table(table, self.folder / "rows.parquet", compression="zstd", store_schema=False)
        command = [f"{ROOT}/build/shardwise", "tokenize", "--tokenizer=bytes", f"--output={self.folder}/ids.jsonl"]
        run("sh", "-c", 'ulimit -d 1048576; "$@"', "sh", *command, self.folder / "rows.parquet")
        self.assertEqual(len(lines_of(self.folder / "ids.jsonl")), 130)

    def test_a_cut_or_damaged_table_is_refused_by_name(self) -> None:
        for path in self.write_tables():
            whole = path.read_bytes()
            flipped = whole[:300] + bytes([whole[300] ^ 1]) + whole[301:]
            for content in (
                whole[: len(whole) // 2],
                whole[:-8],
                b"",
                flipped if path.suffix == ".parquet" else b"text",
            ):
                path.write_bytes(content)
                with self.assertRaises(subprocess.CalledProcessError) as refusal:
                    self.shardwise("train", "rows/config.json", f"data.train={path}")
                self.assertRegex(refusal.exception.stderr, f"{path.name}: is no .* file, or is damaged or cut short")

    def test_the_schema_judges_as_the_parser_does(self) -> None:
        schema = json.loads((ROOT / "configs/schema.json").read_text())
        Draft7Validator.check_schema(schema)
        validator = Draft7Validator(schema)
        for pattern in ("*.json", "strategies/*.json", "tuning/*.json", "benchmarks/*.json"):
            for path in set((ROOT / "configs").glob(pattern)) - {ROOT / "configs/schema.json"}:
                validator.validate(json.loads(path.read_text()))
        cases: list[tuple[Any, bool]] = [
            ({"zero_optimization": {"stage": "auto", "overlap_comm": 1}, "_note": 1}, True),
            ({"zero_optimization": True, "bfloat16": {"enabled": "auto"}}, True),
            ({"optimizer": {"type": "fusedadam"}, "memory_limit": "16 GiB", "max_steps": 5e2, "seed": None}, True),
            ({"zero_optimization": {"stage": 4}}, False),
            ({"bf16": True, "max_steps": -1, "learning_rate": "5e-3", "evaluation_strategy": "epoch"}, True),
            ({"data": {"train": [{"path": "tied/train.bin", "weight": 2}], "eval": {"a": "tied/eval.bin"}}}, True),
            ({"data": {"train": [{"path": "tied/train.bin", "weigth": 2}]}}, False),
            ({"max_step": 3}, False),
            ({"memory_limit": "much"}, False),
            ({"optimizer": {"params": {"betas": [0.9]}}}, False),
            ({"amp": {"enabled": True}}, False),
        ]
        for config, valid in cases:
            (self.folder / "config.json").write_text(json.dumps(config))
            plan = run(ROOT / "build/shardwise", "plan", "tied/config.json", self.folder / "config.json", check=False)
            self.assertEqual((validator.is_valid(config), plan.returncode == 0), (valid, valid), config)

    def test_squad_rows_point_at_their_answers_and_are_scored(self) -> None:
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "who", *(f"w{number}" for number in range(40))]
        BertWordPieceTokenizer({word: place for place, word in enumerate(words)}).save(f"{self.folder}/tokenizer.json")
        passage = "Thé " + " ".join(words[6:])
        questions = [
            {"id": text, "question": "Who", "answers": [{"text": text, "answer_start": passage.index(text)}]}
            for text in ("Thé w0", "w17 w18", "w39")
        ]
        squad, rows, spans = (self.folder / name for name in ("squad.json", "rows.jsonl", "run/spans.jsonl"))
        squad.write_text(json.dumps({"data": [{"paragraphs": [{"context": passage, "qas": questions}]}]}))
        script = (sys.executable, ROOT / "examples/squad.py")
        run(*script, "rows", squad, rows, "--tokenizer", self.folder, "--length=20", "--stride=8")
        self.shardwise("eval", "bert/config.json", f"data.eval={rows}")
        self.assertIn("f1", json.loads(run(*script, "score", squad, rows, spans).stdout))

        def scored(longer_by: int) -> Any:  # noqa: ANN401
            answers = [(row["start_positions"], row["end_positions"]) for row in lines_of(rows)]
            lines = [{"start": start, "end": max(start, end + longer_by), "score": start} for start, end in answers]
            spans.write_text("".join(json.dumps(line) + "\n" for line in lines))
            return json.loads(run(*script, "score", squad, rows, spans).stdout)

        self.assertEqual(scored(0), {"exact_match": 100, "f1": 100})
        self.assertAlmostEqual(scored(-1)["f1"], 100 * (2 / 3 + 2 / 3 + 1) / 3)  # one of two words, twice

        squad.write_text(json.dumps({"data": [{"paragraphs": [{"context": " " + passage, "qas": questions}]}]}))
        shifted = run(*script, "rows", squad, rows, "--tokenizer", self.folder, check=False)
        self.assertIn("does not have 'Thé w0' at answer_start 0", shifted.stderr)


if __name__ == "__main__":
    unittest.main()
