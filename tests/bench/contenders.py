"""The models of the comparison, and the racers that train them or show what the machine can do."""

import json
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import ENVIRONMENT, GPT2, PROGRAM, RANKS, Config, assignments, launch
from race import Racer

SHARD_ELEMENTS = 62_220_288  # of limits.cpp


@dataclass(frozen=True)
class Shape:
    name: str
    family: str
    blocks: int
    width: int
    inner_width: int
    heads: int
    key_heads: int
    vocabulary: int
    length: int = 1024
    accumulation: int = 2

    def flops_per_token(self) -> float:
        """Forward and backward, with causal attention counted as half, and nothing recomputed."""
        attention = self.width * (2 + 2 * self.key_heads / self.heads) + self.length
        mlp = self.inner_width * (2 if self.family == "gpt2" else 3)
        return 6 * self.width * (self.blocks * (attention + mlp) + self.vocabulary)

    def config(self) -> Config:
        gpt2 = {"n_layer": self.blocks, "n_embd": self.width, "n_inner": self.inner_width, "n_head": self.heads}
        llama = {
            "num_hidden_layers": self.blocks,
            "hidden_size": self.width,
            "intermediate_size": self.inner_width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "tie_word_embeddings": True,
            "max_position_embeddings": 8192,
        }
        model = {"model_type": self.family, "vocab_size": self.vocabulary, **(gpt2 if self.family == "gpt2" else llama)}
        data = {"sequence_length": self.length}
        return {**GPT2, "model": model, "data": data, "gradient_accumulation_steps": self.accumulation}


SHAPES = {
    "gpt2": Shape("GPT-2 124M", "gpt2", 12, 768, 3072, 12, 12, 50257),
    "llama": Shape("Llama 135M", "llama", 30, 576, 1536, 9, 3, 49152),
}
PEERS = ("DDP", "FSDP2", "FSDP2, compiled", "DeepSpeed, stage 2", "DeepSpeed, stage 3")


class Contenders:
    """Their files go into `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def config_file(self, shape: Shape, corpus_tokens: int = 1 << 20) -> Path:
        corpus = self.folder / f"{shape.vocabulary}-{corpus_tokens}.bin"
        if not corpus.exists():
            ids = random.Random(0).choices(range(shape.vocabulary), k=1 << 20)
            corpus.write_bytes(b"".join(value.to_bytes(2, "little") for value in ids) * (corpus_tokens >> 20))
        config = {**shape.config(), "max_steps": 100_000, "save_steps": 0, "logging_steps": 1}
        config["data"]["train"] = str(corpus)
        file = self.new_folder() / "config.json"
        file.write_text(json.dumps({**config, "output_dir": str(file.parent / "run")}))
        return file

    def shardwise(
        self, shape: Shape, settings: dict[str, Any], ranks: int = RANKS, copies: int = 1, corpus_tokens: int = 1 << 20
    ) -> Racer:
        commands = [
            [
                *launch(ranks if ranks > 1 else 0),
                "train",
                self.config_file(shape, corpus_tokens),
                *assignments(settings),
            ]
            for _ in range(copies)
        ]
        return Racer(commands, ranks * shape.accumulation * shape.length)

    def peer(self, shape: Shape, name: str, precision: str) -> Racer:
        script = Path(__file__).with_name("peer.py")
        command = [*launch(RANKS, sys.executable), script, name, precision, shape.family, self.new_folder() / "store"]
        return Racer([command], RANKS * shape.accumulation * shape.length, self.python_environment())

    def peer_adamw(self, name: str) -> Racer:
        command = [sys.executable, str(Path(__file__).with_name("peer_adamw.py")), name]
        return Racer([command] * RANKS, 28 * SHARD_ELEMENTS, self.python_environment())

    @staticmethod
    def limit(work: str) -> Racer:
        """On every rank's core."""
        return Racer([[PROGRAM.with_name("shardwise-limits"), work]] * RANKS, work=0)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    @staticmethod
    def python_environment() -> dict[str, str]:
        """Huge pages spare PyTorch a fault for each page of each large tensor. Its compilers look for ninja."""
        path = f"{Path(sys.executable).parent}:{ENVIRONMENT['PATH']}"
        return {"OMP_NUM_THREADS": "1", "THP_MEM_ALLOC_ENABLE": "1", "GLOO_SOCKET_IFNAME": "lo", "PATH": path}
