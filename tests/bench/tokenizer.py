#!/usr/bin/env python3
"""Compares `shardwise tokenize` with the tokenizers library, for the same ids and for speed on the same cores.

The corpus is the machine's message catalogues (many scripts), Python's own source, and seeded runs of emoji, marks
and odd white space. Needs tokenizers and huggingface_hub.
"""

import argparse
import array
import gettext
import json
import random
import sysconfig
import tempfile
import time
import unicodedata
from pathlib import Path

from harness import PROGRAM, describe_machine, output_of, print_table
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures/text"
MODELS = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "allenai/OLMo-2-0425-1B-Instruct",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
    *(FIXTURES / name for name in ("llama3", "qwen", "llama2", "mistral")),
]
PART_BYTES = 5 << 20


def catalogue(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return "\n".join(vars(gettext.GNUTranslations(file))["_catalog"].values())
    except (UnicodeError, ValueError, IndexError):
        return ""


def oddities(draw: random.Random) -> str:
    spaces = " \t\n\r\x0b\x0c\x1c\x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u3000\ufeff\x04"
    old = [chr(point) for point in range(33, 0x3400) if unicodedata.ucd_3_2_0.category(chr(point)) != "Cn"]
    emoji = [*map(chr, range(0x1F300, 0x1F6C6)), "\u200d", "\ufe0f"]
    pools = [spaces, "  \n", old, emoji, "0123456789", ["'s", "'LL", "'", "a", "<|endoftext|>", "<|im_end|>", "<|"]]
    return "".join("".join(draw.choices(draw.choice(pools), k=draw.randint(1, 5))) for _ in range(150_000))


def corpus() -> list[str]:
    draw = random.Random(0)
    parts = []
    for paths in (Path("/usr/share/locale").rglob("*.mo"), Path(sysconfig.get_path("stdlib")).glob("*.py")):
        files = sorted(paths)
        draw.shuffle(files)
        text = ""
        while files and len(text) < PART_BYTES:
            path = files.pop()
            text += (catalogue(path) if path.suffix == ".mo" else path.read_text())[:100_000]
        parts.append(text)
    text = "".join([*parts, oddities(draw)])
    return [text[first : first + 4000] for first in range(0, len(text), 4000)]


def shardwise_ids(folder: Path, source: Path) -> tuple[list[int], float]:
    start = time.perf_counter()
    output_of([PROGRAM, "tokenize", "--tokenizer", folder, "--output", source.with_suffix(".bin"), source])
    seconds = time.perf_counter() - start
    shard = source.with_suffix(".bin").read_bytes()
    return array.array("H" if shard[4] == 1 else "I", shard[1024:]).tolist(), seconds


def closed(ids: list[int], end: int) -> list[int]:
    """With the end token that shardwise puts after a document, unless it is there."""
    return ids if ids[-1:] == [end] else [*ids, end]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="folders or hub names")
    documents = corpus()
    whole = "".join(documents)
    megabytes = len(whole.encode()) / 1e6
    rows = []
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
        (Path(name) / "whole.txt").write_bytes(whole.encode())
        for model in parser.parse_args().models:
            folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns="*.json"))
            ours, our_seconds = shardwise_ids(folder, Path(name) / "rows.jsonl")
            library = Tokenizer.from_file(str(folder / "tokenizer.json"))
            library.no_truncation()
            start = time.perf_counter()
            encodings = library.encode_batch_fast(documents)
            speeds = megabytes / our_seconds, megabytes / (time.perf_counter() - start)
            same = ours == [token for encoding in encodings for token in closed(encoding.ids, ours[-1])]
            same &= shardwise_ids(folder, Path(name) / "whole.txt")[0] == closed(library.encode(whole).ids, ours[-1])
            figures = [f"{speeds[0]:.1f}", f"{speeds[1]:.1f}", f"{speeds[0] / speeds[1]:.1f}x"]
            rows.append([Path(model).name, f"{len(ours):,}", "yes" if same else "NO", *figures])
    print(f"{describe_machine()}; {megabytes:.1f} MB")
    print_table(["tokenizer", "tokens", "same ids", "shardwise, MB/s", "tokenizers, MB/s", "ratio"], rows)
    if any(row[2] != "yes" for row in rows):
        raise SystemExit("FAILED: the ids differ")


if __name__ == "__main__":
    main()
