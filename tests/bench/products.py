#!/usr/bin/env python3
"""Races our matrix multiplications against MKL, oneDNN and BLIS on one core, over the large shapes of a step. It needs
requirements.txt, BLIS and a configured build/."""

import argparse
import ctypes.util
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from contenders import SHAPES, Contenders, Shape
from harness import ENVIRONMENT, PROGRAM, describe_machine, has_bf16, output_of, print_table

TURN_S = 0.1
HEAD_TOKENS = 256  # in a chunk of the logits


def products_of(shape: Shape, tokens: int) -> Iterator[tuple[str, list[str]]]:
    """Each linear layer's three products, as the end of a request of kernel_rates.cpp."""
    qkv = shape.width + 2 * shape.width * shape.key_heads // shape.heads
    expanded = shape.inner_width * (1 if shape.family == "gpt2" else 2)
    layers = [(tokens, shape.width, outputs) for outputs in (qkv, shape.width, expanded)]
    layers += [(tokens, shape.inner_width, shape.width), (HEAD_TOKENS, shape.width, -(-shape.vocabulary // 64) * 64)]
    for rows, inputs, outputs in layers:
        requests = [
            f"{rows} {outputs} {inputs} 0 1",
            f"{rows} {inputs} {outputs} 0 0",
            f"{outputs} {inputs} {rows} 1 0",
        ]
        yield f"{rows} x {inputs} to {outputs}", requests


def start(command: Sequence[str | Path]) -> subprocess.Popen[str]:
    environment = {**ENVIRONMENT, **Contenders.python_environment()}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def rate(server: subprocess.Popen[str], request: str) -> float:
    assert server.stdin is not None and server.stdout is not None
    print(request, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def compare(servers: dict[str, subprocess.Popen[str]], request: str, turns: int) -> str:
    """Our rate, and the median over the turns of its ratio to the library that comes closest."""
    rates = [{name: rate(server, request) for name, server in servers.items()} for _ in range(turns)]
    ratios = {name: statistics.median(turn["ours"] / turn[name] for turn in rates) for name in list(servers)[1:]}
    best = min(ratios, key=ratios.__getitem__)
    return f"{statistics.median(turn['ours'] for turn in rates) / 1e9:.0f}, {ratios[best]:.2f}x {best}"


def main() -> None:
    output_of(["cmake", "--build", PROGRAM.parent, "--target", "shardwise", "shardwise-kernel-rates"])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blis", default=ctypes.util.find_library("blis"), help="its shared library")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    if not arguments.blis:
        parser.error("BLIS is not installed. Install it, or give its library with --blis.")

    print(describe_machine())
    peer: list[str | Path] = [sys.executable, Path(__file__).with_name("peer_products.py")]
    with ExitStack() as stack:
        servers = {"ours": stack.enter_context(start([PROGRAM.with_name("shardwise-kernel-rates")]))}
        for name, library in {"MKL": "MKL", "oneDNN": "oneDNN", "BLIS": arguments.blis}.items():
            servers[name] = stack.enter_context(start([*peer, library]))
        for precision in ["fp32", "bf16"] if has_bf16() else ["fp32"]:
            able = {name: server for name, server in servers.items() if precision == "fp32" or name != "BLIS"}
            rows = [
                [name, *(compare(able, f"{TURN_S} {precision} product {one}", arguments.turns) for one in three)]
                for shape in SHAPES.values()
                for name, three in products_of(shape, arguments.tokens)
            ]
            print_table([f"{precision}: GFLOP/s, over the best", "output", "input gradient", "weight gradient"], rows)


if __name__ == "__main__":
    main()
