"""Follows a run's metrics.jsonl, and passes each step to W&B, MLflow or trackio once. The run never waits for it.

The first line on standard input has the settings, and the second says how the run has ended. Without the second, the
run was killed. Each line on standard output is a message or a warning for the user.
"""

import contextlib
import fcntl
import importlib
import json
import math
import os
import queue
import re
import select
import shutil
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import Any

Values = dict[str, Any]
FIRST_PAUSE, LONGEST_PAUSE = 1, 60  # seconds between attempts


def trainer_names(figures: Values) -> Values:
    """As the Trainer's callbacks name them, so that dashboards carry over."""
    return {f"eval/{key[5:]}" if key.startswith("eval_") else f"train/{key}": value for key, value in figures.items()}


def flattened(section: Values, prefix: str = "") -> Values:
    flat = {}
    for key, value in section.items():
        flat.update(flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


class Note:
    """What output_dir remembers of its record. The lock keeps a resumed run behind a killed one that still sends."""

    def __init__(self, path: Path, resumes: bool) -> None:
        self.file = path.open("a+")
        fcntl.flock(self.file, fcntl.LOCK_EX)
        self.file.seek(0)
        self.values: Values = {}
        for line in self.file.read().split("\n")[:-1] if resumes else []:
            self.values.update(json.loads(line))
        self.file.truncate(0)
        self.set(**self.values)

    def set(self, **values: Any) -> None:
        self.values.update(values)
        print(json.dumps(values), file=self.file, flush=True)


class Wandb:
    def __init__(self, client: Any, settings: Values, note: Note) -> None:
        self.note = note
        # An offline file that was never closed has lost its end. All of its steps are sent anew.
        if Path(note.values.get("unclosed") or "").match(f"offline-run-*-{note.values.get('id')}"):
            shutil.rmtree(note.values["unclosed"], ignore_errors=True)
        note.set(id=note.values.get("id", uuid.uuid4().hex[:12]), unclosed=None)
        self.run = client.init(
            id=note.values["id"],
            resume="allow",
            name=settings["name"] or os.environ.get("WANDB_NAME") or settings["folder_name"],
            project=settings["wandb_project"] or os.environ.get("WANDB_PROJECT") or settings["project"],
            entity=settings["wandb_team"] or None,
            group=settings["wandb_group"] or None,
            dir=os.environ.get("WANDB_DIR") or settings["folder"],
            settings={"console": "off"},
        )
        self.run.config.update(settings["config"], allow_val_change=True)
        self.where = str(Path(self.run.dir).parent) if self.run.offline else self.run.url
        self.held = note.values.get("step", -1) if self.run.offline else self.run.step - 1
        note.set(unclosed=self.where if self.run.offline else None)

    def send(self, steps: list[tuple[int, Values]]) -> None:
        for step, figures in steps:
            self.run.log(trainer_names(figures | {"global_step": step}), step=step, commit=True)
            self.held = step

    def close(self, ending: str) -> None:
        self.run.finish(exit_code=0 if ending in ("finished", "stopped") else 1)
        self.note.set(step=self.held, unclosed=None)


class Mlflow:
    def __init__(self, client: Any, settings: Values, note: Note) -> None:
        self.entities, self.client = client.entities, client.MlflowClient()
        if "id" not in note.values:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
            experiment = (
                client.set_experiment(name).experiment_id if name else os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
            )
            note.set(
                id=self.client.create_run(experiment, run_name=settings["name"] or settings["folder_name"]).info.run_id
            )
        self.id = note.values["id"]
        self.where = f"the run {self.id}"
        self.client.update_run(self.id, status="RUNNING")
        data = self.client.get_run(self.id).data
        # MLflow lets no parameter change, so a resumed run adds only new ones.
        new = {self.allowed(key): str(value)[:500] for key, value in flattened(settings["config"]).items()}
        self.client.log_batch(
            self.id, params=[self.entities.Param(*item) for item in new.items() if item[0] not in data.params]
        )
        self.held = int(data.metrics.get("global_step", -1))

    @staticmethod
    def allowed(name: str) -> str:
        return re.sub(r"[^\w.\- /]", "_", name)

    def send(self, steps: list[tuple[int, Values]]) -> None:
        """A request has whole steps, so the server's global_step says exactly what it holds."""
        batch, now = [], int(time.time() * 1000)
        for step, figures in steps:
            named = figures | {"global_step": step}
            batch += [self.entities.Metric(self.allowed(key), float(value), now, step) for key, value in named.items()]
            if step == steps[-1][0] or len(batch) > 500:
                self.client.log_batch(self.id, metrics=batch)
                batch, self.held = [], step

    def close(self, ending: str) -> None:
        self.client.set_terminated(self.id, {"finished": "FINISHED", "failed": "FAILED"}.get(ending, "KILLED"))


class Trackio:
    def __init__(self, client: Any, settings: Values, note: Note) -> None:
        project = os.environ.get("TRACKIO_PROJECT") or settings["project"]
        note.set(name=note.values.get("name", f"{settings['name'] or settings['folder_name']}-{uuid.uuid4().hex[:6]}"))
        self.client, self.where = client, f"the run {note.values['name']} of the project {project}"
        client.init(project=project, name=note.values["name"], config=settings["config"], resume="allow")
        storage = importlib.import_module("trackio.sqlite_storage").SQLiteStorage
        last = storage.get_max_step_for_run(project, note.values["name"])
        self.held = -1 if last is None else last

    def send(self, steps: list[tuple[int, Values]]) -> None:
        for step, figures in steps:
            self.client.log(trainer_names(figures), step=step)
            self.held = step

    def close(self, ending: str) -> None:
        self.client.finish()


def await_ending(seconds: float) -> str:
    """Empty while the run goes on."""
    try:
        if not select.select([sys.stdin], [], [], seconds)[0]:
            return ""
        return os.read(sys.stdin.fileno(), 64).decode().strip() or "killed"
    except ConnectionError:
        return "killed"


def follow(log: Path, steps: "queue.Queue[Any]") -> None:
    """Queues each step once its evaluation can no longer follow, and then the run's ending."""
    step, figures, rest, ending = -1, dict[str, Any](), b"", ""
    try:
        with log.open("rb") as file:
            while not ending:
                ending = await_ending(0.2)
                *lines, rest = (rest + file.read()).split(b"\n")
                for line in map(json.loads, filter(bytes.strip, lines)):
                    if figures and line["step"] != step:
                        steps.put((step, figures))
                        figures = {}
                    step = line.pop("step")
                    for key, value in line.items():
                        figures["learning_rate" if key == "lr" else key] = math.nan if value is None else float(value)
        if figures and ending != "killed":
            steps.put((step, figures))
    finally:
        steps.put(ending or "unread")


def without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) > 5 and re.search("KEY|TOKEN|PASSWORD|SECRET", name):
            text = text.replace(value, "***")
    return re.sub(r"//[^/\s]*@", "//***@", " ".join(text.split()))[:400]


def main() -> None:
    os.setsid()  # It outlives a signal to the run's process group, and sends what is left.
    settings = json.loads(b"".join(iter(lambda: os.read(sys.stdin.fileno(), 1), b"\n")))
    answers = os.dup(sys.stdout.fileno())
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

    def say(kind: str, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(answers, json.dumps({kind: without_secrets(text)}).encode() + b"\n")

    service, folder = settings["service"], Path(settings["folder"])
    queued: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=follow, args=(folder / "metrics.jsonl", queued), daemon=True).start()
    note = Note(folder / f".{service}.jsonl", settings["resumes"])
    kinds: Values = {"wandb": Wandb, "mlflow": Mlflow, "trackio": Trackio}
    record, waiting, ending, pause = None, [], "", 0
    while True:
        time.sleep(pause or 0.2)
        while not queued.empty():
            waiting.append(queued.get())
        if waiting and isinstance(waiting[-1], str):
            ending = waiting.pop()
        try:
            if record is None:
                record = kinds[service](sys.modules[service], settings, note)
                say("message", record.where)
            record.send([item for item in waiting if item[0] > record.held])
            waiting, pause = [], 0
            if ending:
                record.close(ending)
                return None if ending == "unread" else say("done", "")
        except Exception as error:
            if not pause:
                say("warning", f"{type(error).__name__}: {error}")
            if ending:
                return None
            pause = min(LONGEST_PAUSE, 2 * pause or FIRST_PAUSE)
            record = None if service == "mlflow" else record  # A request that failed may still have arrived.


if __name__ == "__main__":
    main()
