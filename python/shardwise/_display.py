"""Shows a run's events in a terminal or a notebook, and hands them to the user's callbacks."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from tqdm.auto import tqdm

from shardwise._errors import RunWarning
from shardwise._rank import Values


@dataclass
class Display:
    quiet: bool = False
    on_log: Callable[[Values], object] | None = None
    on_checkpoint: Callable[[Path], object] | None = None
    last_step: int = 0
    logging_steps: int = 1
    bars: "dict[str, tqdm[NoReturn]]" = field(default_factory=dict)

    def show(self, kind: str, values: Values) -> None:
        match kind:
            case "message" if not self.quiet:
                tqdm.write(values["text"])
            case "output":  # It may say why a rank has crashed, so `quiet` does not hide it.
                print(values["text"], end="", file=sys.stderr, flush=True)
            case "warning":
                warnings.warn(values["text"], RunWarning, stacklevel=2)
            case "start":
                self.last_step, self.logging_steps = values["last_step"], values["logging_steps"]
            case "progress" if values["work"]:
                self.advance(values["work"], values["done"], values["total"])
            case "progress":
                for name in set(self.bars) - {"training"}:
                    self.bars.pop(name).close()
            case "step":
                self.show_step(values)
            case "evaluation":
                losses = "  ".join(f"{name} {value:.4f}" for name, value in values.items() if name != "step")
                self.show("message", {"text": f"step {values['step']}  {losses}"})
                self.log(values)
            case "checkpoint" if self.on_checkpoint:
                self.on_checkpoint(Path(values["folder"]))

    def show_step(self, values: Values) -> None:
        step = values["step"]
        figures = f"loss {values['loss']:.4f}, {values['tokens_per_s']:,.0f} tokens/s"
        self.advance("training", step, self.last_step, figures)
        if step in (1, self.last_step) or step % self.logging_steps == 0 or values.get("skipped"):
            self.log(values)

    def log(self, values: Values) -> None:
        if self.on_log:
            self.on_log(values)

    def advance(self, name: str, done: int, total: int, figures: str = "") -> None:
        if self.quiet:
            return
        if name not in self.bars:
            unit = {"training": "step", "tokenising": "B", "evaluating": "sample"}[name]
            stays = name == "training"
            self.bars[name] = tqdm(desc=name, initial=done, total=total, unit=unit, unit_scale=unit == "B", leave=stays)
        bar = self.bars[name]
        bar.total = total
        bar.set_postfix_str(figures, refresh=False)
        bar.update(done - bar.n)

    def close(self) -> None:
        for bar in self.bars.values():
            bar.close()
