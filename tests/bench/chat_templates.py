#!/usr/bin/env python3
"""Compares `shardwise tokenize` with transformers' apply_chat_template, on every template in the trl wheel.

The ids must be equal, and so must the targets where a template has {% generation %} marks. Where it has none, the
targets must hold the answers and nothing that another role says. A conversation of which the template drops a part
must be refused. Needs transformers, and trl without its dependencies.
"""

import argparse
import importlib.metadata
import json
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from harness import PROGRAM
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

BASE = Path(__file__).resolve().parents[1] / "fixtures/text/gpt2/tokenizer.json"
MARKER = re.compile(r"<[|｜/]?[\w▁]+[|｜]?>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001
Row = dict[str, Any]


def turn(role: str, content: str, **more: object) -> Row:
    return {"role": role, "content": content, **more}


PARAMETERS = {"type": "object", "properties": {"z": {"type": "string", "description": "A fruit."}}, "required": ["z"]}
TOOL = {"type": "function", "function": {"name": "weigh", "description": "Weighs.", "parameters": PARAMETERS}}
CALL = {"type": "function", "id": "call12345", "function": {"name": "weigh", "arguments": {"z": "pêche-5"}}}
ASKED, ANSWERED = turn("user", "ASK the ranks?"), turn("assistant", "SAY they share.")
CONVERSATIONS: dict[str, Row] = {
    "plain": {"messages": [ASKED, ANSWERED]},
    "multi-turn": {"messages": [ASKED, turn("assistant", "SAY 你好 "), turn("user", " ASK\n"), ANSWERED]},
    "system": {"messages": [turn("system", "ASK kindly."), ASKED, ANSWERED]},
    "reasoning": {
        "messages": [
            ASKED,
            turn("assistant", "SAY one.", reasoning_content="Hm."),
            ASKED,
            turn("assistant", "SAY two.", reasoning_content="So."),
        ]
    },
    "tools": {
        "tools": [TOOL],
        "messages": [
            ASKED,
            turn("assistant", "", tool_calls=[CALL]),
            turn("tool", "ASK 80 g", name="weigh", tool_call_id=CALL["id"]),
            ANSWERED,
        ],
    },
}


def tokenizer_for(source: str) -> PreTrainedTokenizerFast:
    base = Tokenizer.from_file(str(BASE))
    base.add_special_tokens(sorted(set(MARKER.findall(source))))
    return PreTrainedTokenizerFast(tokenizer_object=base, chat_template=source, bos_token="<s>", eos_token="</s>")


def drops_a_part(text: str, row: Row) -> bool:
    """Whether transformers' own text lacks a turn, the last reasoning, the tool or the call."""
    messages = row["messages"]
    parts = [message["content"].strip() for message in messages] + [messages[-1].get("reasoning_content", "")]
    if "tools" in row:
        parts += ["Weighs.", "che-5"]
    return any(part not in text for part in parts)


def judge(tokenizer: PreTrainedTokenizerFast, folder: Path, row: Row) -> str:
    has_marks = re.search(r"\{%-?\s*generation", tokenizer.chat_template) is not None
    try:
        theirs = tokenizer.apply_chat_template(
            row["messages"], tools=row.get("tools"), return_assistant_tokens_mask=has_marks
        )
    except Exception:
        return "not rendered by transformers"
    (folder / "rows.jsonl").write_text(json.dumps(row))
    command = [PROGRAM, "tokenize", "--tokenizer", folder, "--output", folder / "ids.jsonl", folder / "rows.jsonl"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    loses_a_part = drops_a_part(tokenizer.decode(theirs["input_ids"]), row)
    if done.returncode != 0:
        return "refused, as it loses a part" if loses_a_part and "leaves out" in done.stderr else "refused"
    if loses_a_part:
        return "A PART IS LOST"
    ours = json.loads((folder / "ids.jsonl").read_text())
    if ours["input_ids"] != theirs["input_ids"]:
        return "OTHER IDS"
    if has_marks:
        is_target = [int(label >= 0) for label in ours["labels"]]
        return "equal, with marks" if is_target == theirs["assistant_masks"] else "OTHER TARGETS"
    targets = tokenizer.decode([label for label in ours["labels"] if label >= 0])
    whole = tokenizer.decode(ours["input_ids"])
    return "equal" if "ASK" not in targets and targets.count("SAY") == whole.count("SAY") else "OTHER TARGETS"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="*", type=Path, help="Jinja files, in place of trl's")
    of_trl = Path(str(importlib.metadata.distribution("trl").locate_file("trl/chat_templates")))
    paths = parser.parse_args().templates or sorted(of_trl.glob("*.jinja"))
    verdicts: Counter[str] = Counter()
    refused = set()
    for path in paths:
        tokenizer = tokenizer_for(path.read_text())
        with tempfile.TemporaryDirectory() as name:
            tokenizer.save_pretrained(name)
            for kind, row in CONVERSATIONS.items():
                verdict = judge(tokenizer, Path(name), row)
                verdicts[verdict] += 1
                if verdict == "refused":
                    refused.add(path)
                if verdict == "refused" or verdict.isupper():
                    print(f"{path.stem}, {kind}: {verdict}", flush=True)
    print(f"{len(paths)} templates, of which {len(refused)} were refused. Conversations: {dict(verdicts)}")
    if any(verdict.isupper() for verdict in verdicts) or 20 * len(refused) > len(paths):
        raise SystemExit("FAILED")


if __name__ == "__main__":
    main()
