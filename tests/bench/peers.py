#!/usr/bin/env python3
"""Compares shardwise with its peers, with itself and with the machine's limits.

It needs requirements.txt, a configured build/, 20 GiB of memory and about an hour."""

import argparse
import dataclasses
import json
import random
import statistics
import sys
import tempfile
from contextlib import ExitStack, nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path

from chart import Standing, draw
from contenders import PEERS, SHAPES, Contenders, Shape
from harness import (
    MIB,
    PROGRAM,
    RANKS,
    Config,
    describe_machine,
    has_bf16,
    launch,
    only_avx2,
    output_of,
    print_table,
    shardwise,
)
from race import Racer, race

SECTIONS = ("adamw", "kernels", "peers", "own", "growth")
LIMIT_STEPS = 60
PRECISIONS: dict[str, Config] = {
    "fp32": {},
    "tf32": {"tf32": True},
    "bf16": {"bf16.enabled": True},
    "fp16": {"fp16.enabled": True, "fp16.initial_scale_power": 8},  # low, so that no step is skipped
}


def best_rate(limit: Racer) -> float:
    """Of one core in its best round, by the program's own clock."""
    return max(float(amount) / float(seconds) for program in limit.programs for _, amount, seconds in program.steps)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Comparison(Contenders):
    def __init__(self, folder: Path, shapes: list[Shape], precisions: list[str], steps: int, rounds: int) -> None:
        super().__init__(folder)
        self.shapes, self.precisions, self.steps, self.rounds = shapes, precisions, steps, rounds

    def ours(self, shape: Shape, precision: str, stage: int = 3) -> Racer:
        return self.shardwise(shape, {"zero_optimization.stage": stage, **PRECISIONS[precision]})

    def against_peers(self, chart: Path | None) -> None:
        standings: dict[str, list[Standing]] = {}
        shares = []
        for precision in self.precisions:
            own = ["tf32", "fp32"] if precision == "fp32" else ["bf16", "tf32", "fp32"]
            compared = own[: own.index(precision) + 1]
            rows = []
            for shape in self.shapes:
                work = f"{shape.name}, {'AVX2' if precision == 'fp32' else 'all instructions'}"
                with only_avx2() if precision == "fp32" else nullcontext():
                    standings[work], limit = self.race_peers(shape, own, precision)
                ours = standings[work][: len(compared)]
                for one in standings[work]:
                    speeds = [f"{our.tokens_per_s / one.tokens_per_s:.2f}x" for our in ours]
                    sizes = [f"{one.peak_rss_mib:.0f}", f"{ours[0].peak_rss_mib / one.peak_rss_mib:.2f}x"]
                    rows.append([shape.name, one.trainer, f"{one.tokens_per_s:.0f}", *speeds, *sizes])
                shares.append([f"{work}, {precision}", f"{limit:.0f}", f"{ours[-1].tokens_per_s / limit:.0%}"])
            ratios = [f"shardwise's speed in {name}" for name in compared]
            print_table(["model", "trainer", "tokens/s", *ratios, "peak RSS, MiB", "shardwise's RSS"], rows)
        print_table(["work", "tokens/s at the cores' peak FLOP/s", "shardwise's MFU"], shares)
        if chart:
            draw(chart, standings)

    def race_peers(self, shape: Shape, own: list[str], precision: str) -> tuple[list[Standing], float]:
        """Our run in the first of the `own` precisions races each of the others and each peer in turn, since they do
        not all fit into memory at once. Also returns the tokens a second at the peak of the peers' precision."""
        others = {f"shardwise, {name}": partial(self.ours, shape, name) for name in own[1:]}
        others |= {f"{name}, {precision}": partial(self.peer, shape, name, precision) for name in PEERS}
        speeds, sizes = [], {}
        ratios: dict[str, list[float]] = {}
        with self.ours(shape, own[0]) as ours, self.limit(f"peak-{precision}") as peak:
            for name in list(others) * self.rounds:
                with others[name]() as other:
                    speed, theirs, _ = race({ours: self.steps, other: self.steps, peak: LIMIT_STEPS})
                    size, sizes[name] = ours.peak_rss_bytes() / MIB, other.peak_rss_bytes() / MIB
                note(f"{shape.name}: {speed:.0f} tokens/s in {own[0]} beside {theirs:.0f} of {name}")
                speeds.append(speed)
                ratios.setdefault(name, []).append(speed / theirs)
            limit = RANKS * best_rate(peak) / shape.flops_per_token()
        # The machine drifts between races, so another's speed is our median speed over its own race's ratio.
        speed = statistics.median(speeds)
        standings = [Standing(name, speed / statistics.median(ratios[name]), sizes[name]) for name in ratios]
        return [Standing(f"shardwise, {own[0]}", speed, size), *standings], limit

    def against_itself(self) -> None:
        columns = []
        for shape in self.shapes:
            steps, ratios = self.steps, {}
            with self.ours(shape, "fp32") as base:
                with self.ours(shape, "fp32", 0) as whole, self.shardwise(shape, {"threads": 1}, 1, RANKS) as apart:
                    speed, *others = race({base: steps, whole: steps, apart: steps})
                ratios["stage 3 over stage 0"] = speed / others[0]
                ratios["two ranks over two independent runs"] = speed / others[1]
                with self.ours(shape, "bf16") as bf16, self.ours(shape, "fp16") as fp16:
                    speed, *others = race(dict.fromkeys([base, bf16, fp16], max(1, steps // 2)))
                ratios["bf16 over fp32"], ratios["fp16 over fp32"] = (other / speed for other in others)
            short = dataclasses.replace(shape, accumulation=1)
            with self.shardwise(short, {"threads": 1}, 1) as one, self.shardwise(short, {"threads": 2}, 1) as two:
                speeds = race({one: steps, two: steps})
            ratios["one rank: two threads over one"] = speeds[1] / speeds[0]
            note(f"{shape.name}: {ratios}")
            columns.append(ratios)
        rows = [[name, *(f"{column[name]:.3f}x" for column in columns)] for name in columns[0]]
        print_table(["speed", *(shape.name for shape in self.shapes)], rows)

    def adamw(self) -> None:
        """A process's rate depends by a tenth on the pages that it gets, so each is started several times."""
        starts = {f"memory: {work}": partial(self.limit, work) for work in ("read", "copy", "update")}
        starts["AdamW: shardwise"] = partial(self.limit, "adamw")
        starts["AdamW8bit on bf16 weights: shardwise"] = partial(self.limit, "adamw-8bit")
        starts |= {f"AdamW: {name}": partial(self.peer_adamw, name) for name in ("PyTorch", "DeepSpeed")}
        rates: dict[str, list[float]] = {name: [] for name in starts}
        for turn in range(5):
            with ExitStack() as stack:
                racers = {}
                for name in random.Random(turn).sample(list(starts), len(starts)):
                    try:
                        racers[name] = stack.enter_context(starts[name]())
                    except SystemExit as error:
                        if "DeepSpeed" not in name:
                            raise
                        note(f"DeepSpeed's CPU Adam does not build here, and is left out: {error}")
                        del starts[name], rates[name]
                for name, rate in zip(racers, race(dict.fromkeys(racers.values(), 6 * self.steps)), strict=True):
                    rates[name].append(rate / 1e9)
        medians = {name: statistics.median(rates[name]) for name in rates}
        bandwidth = max(rate for name, rate in medians.items() if name.startswith("memory"))
        rows = [
            [name, f"{rate:.1f}", f"{min(rates[name]):.1f} to {max(rates[name]):.1f}", f"{rate / bandwidth:.0%}"]
            for name, rate in medians.items()
        ]
        print_table(["work", "GB/s", "in single races", "of the best memory rate"], rows)

    def kernels(self) -> None:
        """A kernel's limit is the longer of its FLOPs at the peak and its bytes at the rate of memory."""
        cells: dict[str, dict[str, list[str]]] = {}
        for shape, precision in [(shape, precision) for precision in self.precisions for shape in self.shapes]:
            with self.limit(f"peak-{precision}") as peak, self.limit("update") as memory:
                race({peak: LIMIT_STEPS, memory: 5})
                flops, bandwidth = best_rate(peak), best_rate(memory)
            extra = self.new_folder() / "precision.json"
            extra.write_text(json.dumps({"bf16": {"enabled": precision == "bf16"}}))
            command = [*launch(RANKS, PROGRAM.with_name("shardwise-profile")), str(self.steps), self.config_file(shape)]
            profile = json.loads(output_of([*command, extra]))
            kernels = profile["kernels"]
            idle = profile["seconds"] - sum(spent["seconds"] for spent in kernels.values())
            column = cells[f"{shape.name}, {precision}"] = {}
            for name, spent in sorted(kernels.items(), key=lambda item: -item[1]["seconds"]):
                least = max(spent["flops"] / flops, spent["bytes"] / bandwidth)
                share = f"{least / spent['seconds']:.0%}" if least else "no limit"
                column[name] = [f"{spent['seconds'] / profile['seconds']:.1%}", share]
            column["waiting, and all else"] = [f"{idle / profile['seconds']:.1%}", "no limit"]
        names = dict.fromkeys(name for column in reversed(cells.values()) for name in column)
        rows = [
            [name, *(cell for column in cells.values() for cell in column.get(name, ["0%", "not used"]))]
            for name in names
        ]
        print_table(
            ["kernel", *(cell for work in cells for cell in (f"{work}: share of the step", "share of its limit"))], rows
        )

    def planned_mib(self, shape: Shape) -> tuple[float, float]:
        """The arenas, and the part of them that depends on the length of a row."""
        plan = json.loads(shardwise("plan", shape.config(), "--json", f"--ranks={RANKS}", "--set=threads=1", ranks=0))
        arenas = plan["device_bytes"] + plan["host_bytes"]
        return arenas / MIB, (plan["device"]["activations"] + plan["device"]["workspace"]) / MIB

    def growth(self) -> None:
        base = Shape("base", "llama", 4, 384, 1024, 6, 2, 512, length=256)
        larger = {
            "4 blocks, accumulation 2, 10 M tokens": (base, 10, 20),
            "40 blocks": (dataclasses.replace(base, blocks=40), 10, 2),
            "accumulation 20": (dataclasses.replace(base, accumulation=20), 10, 2),
            "100 M tokens": (base, 100, 20),
        }
        with ExitStack() as stack:
            steps = {
                stack.enter_context(self.shardwise(shape, {}, corpus_tokens=millions << 20)): count * self.steps
                for shape, millions, count in larger.values()
            }
            speeds, sizes = race(steps), [racer.peak_rss_bytes() / MIB for racer in steps]
        rows = []
        for (name, (shape, _, _)), speed, size in zip(larger.items(), speeds, sizes, strict=True):
            time = speeds[0] * base.blocks / (speed * shape.blocks)
            arenas = self.planned_mib(shape)[0]
            rows.append([name, f"{time:.2f}x", f"{arenas:.0f}", f"{size - arenas:.0f}"])
        print_table(["run", "time per token and block", "arenas, MiB", "RSS beyond them, MiB"], rows)

        rows = []
        for length in (1024, 2048, 4096, 8192):
            shape = dataclasses.replace(base, length=length, accumulation=1)
            arenas, by_length = self.planned_mib(shape)
            with self.shardwise(shape, {}) as racer:
                rows.append([str(length), f"{by_length:.0f}", f"{racer.peak_rss_bytes() / MIB - arenas:.0f}"])
        print_table(["T", "activations and workspace, MiB", "RSS beyond the arenas, MiB"], rows)


def main() -> None:
    output_of(["cmake", "--build", PROGRAM.parent, "--target", "shardwise", "shardwise-limits", "shardwise-profile"])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each race")
    parser.add_argument("--rounds", type=int, default=1, help="races against each peer")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    native = ["fp32", "bf16"] if has_bf16() else ["fp32"]
    parser.add_argument("--precisions", nargs="+", choices=native, default=native, help="for the peers and kernels")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the peers into")
    arguments = parser.parse_args()

    print(f"{describe_machine()}; PyTorch {version('torch')}, DeepSpeed {version('deepspeed')}")
    with tempfile.TemporaryDirectory() as folder:
        shapes = [SHAPES[name] for name in arguments.models]
        run = Comparison(Path(folder), shapes, arguments.precisions, arguments.steps, arguments.rounds)
        sections = [run.adamw, run.kernels, lambda: run.against_peers(arguments.chart), run.against_itself, run.growth]
        for name in arguments.only:
            sections[SECTIONS.index(name)]()


if __name__ == "__main__":
    main()
