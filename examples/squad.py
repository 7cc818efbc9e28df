#!/usr/bin/env python3
"""SQuAD-format JSON for shardwise's BERT. `rows` needs the tokenizers library, and `score` only Python.

squad.py rows dev-v1.1.json dev.jsonl --tokenizer google-bert/bert-base-uncased
squad.py score dev-v1.1.json dev.jsonl runs/answers/spans.jsonl
"""

import argparse
import json
import re
import string
from collections import Counter
from pathlib import Path
from typing import Any

Row = dict[str, Any]
LONGEST_QUESTION = 64


def check(question: Row, passage: object) -> None:
    if not isinstance(passage, str) or not isinstance(question["question"], str):
        raise SystemExit(f"question {question['id']}: it and its context must be strings")
    for answer in question.get("answers", [])[:1]:
        start, text = answer["answer_start"], answer["text"]
        if not isinstance(start, int) or not text or not passage.startswith(text, start):
            raise SystemExit(f"question {question['id']}: its context does not have {text!r} at answer_start {start!r}")


def questions_in(path: Path) -> list[tuple[Row, str]]:
    """Each with its passage."""
    try:
        paragraphs = [one for article in json.loads(path.read_bytes())["data"] for one in article["paragraphs"]]
        questions = [(question, paragraph["context"]) for paragraph in paragraphs for question in paragraph["qas"]]
        for question, passage in questions:
            check(question, passage)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{path}: cannot be read as SQuAD's data, paragraphs and qas ({error!r})") from error
    return questions


def lines_in(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def write_rows(squad: Path, output: Path, tokenizer_name: str, length: int, stride: int) -> None:
    """A long passage becomes several rows. One whose window lacks the answer points at its first token."""
    from tokenizers import Tokenizer

    questions = questions_in(squad)
    local = Path(tokenizer_name) / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(local)) if local.exists() else Tokenizer.from_pretrained(tokenizer_name)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    opening, separator = tokenizer.encode("").ids
    with output.open("w") as file:
        for question, passage in questions:
            asked = tokenizer.encode(question["question"], add_special_tokens=False).ids
            head = [opening, *asked[: min(LONGEST_QUESTION, length // 2)], separator]
            tokens = tokenizer.encode(passage, add_special_tokens=False)
            ids, offsets, inside = tokens.ids, tokens.offsets, []
            for answer in question.get("answers", [])[:1]:
                begin, end = answer["answer_start"], answer["answer_start"] + len(answer["text"])
                inside = [place for place, (left, right) in enumerate(offsets) if left < end and right > begin]
            room = length - len(head) - 1
            step = min(stride, room)
            for first in range(0, max(1, len(ids) - room + step), step):
                window = ids[first : first + room]
                found = bool(inside) and first <= inside[0] and inside[-1] < first + room
                row = {
                    "input_ids": [*head, *window, separator],
                    "token_type_ids": [0] * len(head) + [1] * (len(window) + 1),
                    "start_positions": len(head) + inside[0] - first if found else 0,
                    "end_positions": len(head) + inside[-1] - first if found else 0,
                    "id": question["id"],
                    "offsets": [None] * len(head) + offsets[first : first + room] + [None],
                }
                print(json.dumps(row, separators=(",", ":")), file=file)


def words_of(text: str) -> list[str]:
    """SQuAD compares in lower case, without punctuation and articles."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def f1_of(found: list[str], wanted: list[str]) -> float:
    shared = (Counter(found) & Counter(wanted)).total()
    return 2 * shared / (len(found) + len(wanted)) if shared else float(found == wanted)


def score(squad: Path, rows_path: Path, spans_path: Path) -> None:
    rows, spans, questions = lines_in(rows_path), lines_in(spans_path), questions_in(squad)
    if len(rows) != len(spans):
        raise SystemExit(f"{spans_path} has {len(spans)} spans, but {rows_path} has {len(rows)} rows")
    by_question: dict[str, list[tuple[Row, Row]]] = {}
    for row, span in zip(rows, spans, strict=True):
        by_question.setdefault(row["id"], []).append((row, span))
    if by_question.keys() != {question["id"] for question, _ in questions}:
        raise SystemExit(f"{rows_path} was not made from {squad}: their questions differ")
    may_abstain = any(not question["answers"] for question, _ in questions)  # as in SQuAD 2
    exact = f1 = 0.0
    for question, passage in questions:
        windows = by_question[question["id"]]
        row, span = max(windows, key=lambda window: window[1]["score"])
        start, end = row["offsets"][span["start"]], row["offsets"][span["end"]]
        abstains = may_abstain and min(other["null_score"] for _, other in windows) > span["score"]
        found = words_of(passage[start[0] : end[1]]) if start and end and not abstains else []
        wanted = [words_of(answer["text"]) for answer in question["answers"]] or [[]]
        exact += found in wanted
        f1 += max(f1_of(found, one) for one in wanted)
    print(json.dumps({"exact_match": 100 * exact / len(questions), "f1": 100 * f1 / len(questions)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    rows, scoring = commands.add_parser("rows"), commands.add_parser("score")
    for command in (rows, scoring):
        command.add_argument("squad", type=Path)
        command.add_argument("rows", type=Path)
    rows.add_argument("--tokenizer", required=True, help="a folder with tokenizer.json, or a hub name")
    rows.add_argument("--length", type=int, default=384, help="the most tokens in a row")
    rows.add_argument("--stride", type=int, default=128, help="tokens from one window's start to the next's")
    scoring.add_argument("spans", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "rows":
        write_rows(arguments.squad, arguments.rows, arguments.tokenizer, arguments.length, arguments.stride)
    else:
        score(arguments.squad, arguments.rows, arguments.spans)


if __name__ == "__main__":
    main()
