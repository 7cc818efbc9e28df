#!/usr/bin/env python3
"""Writes every figure in docs/performance.md anew, on this machine.

The page names a benchmark in each comment of the form <!-- figures: COMMAND -->. This runs the command, and puts the
tables that it prints between that comment and the next <!-- end -->. It needs requirements.txt, a configured build/,
20 GiB of memory, and on two cores about an hour and a half.
"""

import argparse
import os
import platform
import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from harness import PROGRAM, describe_machine, output_of

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PAGE = ROOT / "docs/performance.md"
BLOCK = re.compile(r"<!-- figures: (?P<command>[^\n]*) -->\n(?P<body>.*?)<!-- end -->", re.DOTALL)
MACHINE = "machine"  # This block describes the machine, and runs no command.


def machine() -> str:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    system = platform.freedesktop_os_release()["PRETTY_NAME"]
    names = {"PyTorch": "torch", "DeepSpeed": "deepspeed", "transformers": "transformers", "PEFT": "peft"}
    peers = ", ".join(f"{name} {version(package)}" for name, package in names.items())
    return f"- Machine: {describe_machine()}, {memory:.0f} GiB of RAM, {system}.\n- Peers: {peers}."


def tables_from(command: str) -> str:
    script, *arguments = shlex.split(command)
    print(f"running {command}", file=sys.stderr, flush=True)
    done = subprocess.run(
        [sys.executable, HERE / script, *arguments], cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False
    )
    tables = re.findall(r"(?:^\|.*\n)+", done.stdout, re.MULTILINE)
    if done.returncode != 0 or not tables:
        raise SystemExit(f"{done.stdout}{command} failed. To go on from there, pass --start-at {shlex.quote(command)}.")
    return "\n".join(tables).rstrip()


def blocks() -> dict[str, str]:
    return {block["command"]: block["body"].strip() for block in BLOCK.finditer(PAGE.read_text())}


def fill(command: str, body: str) -> None:
    def replacement(block: re.Match[str]) -> str:
        return f"<!-- figures: {command} -->\n\n{body}\n\n<!-- end -->" if block["command"] == command else block[0]

    PAGE.write_text(BLOCK.sub(replacement, PAGE.read_text()))


def main() -> None:
    commands = [command for command in blocks() if command != MACHINE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start-at", choices=commands, metavar="COMMAND", help="goes on after a failure")
    start = parser.parse_args().start_at
    output_of(["cmake", "--build", PROGRAM.parent, "--target", "shardwise"])
    if start and blocks()[MACHINE] != machine():
        parser.error("the page's earlier figures are from another machine, so it must be written from the start.")
    remaining = commands[commands.index(start) :] if start else commands
    # A run that is cut short must not leave another machine's figures under this machine's name.
    for command in remaining:
        fill(command, "Not measured yet.")
    fill(MACHINE, machine())
    for command in remaining:
        fill(command, tables_from(command))


if __name__ == "__main__":
    main()
