"""train, evaluate and plan give what the C++ program gives."""

import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import pytest

import shardwise

PROGRAM = os.environ["TEST_PROGRAM"]  # built by CMake, apart from the wheel


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_dict_and_rows_train_as_the_program_does_on_files(config, config_file, rows, ranks):
    subprocess.run([PROGRAM, "train", config_file, "--set", "output_dir=program"], check=True)
    logs, checkpoints = [], []
    result = shardwise.train(
        config, train_dataset=rows, ranks=ranks, on_log=logs.append, on_checkpoint=checkpoints.append
    )
    assert weights(result.final) == weights("program/final")
    lines = [json.loads(line) for line in Path("program/metrics.jsonl").read_text().splitlines()]
    figures = ("step", "loss", "grad_norm", "lr")
    expected = [line for line in lines if line["step"] in (1, 2, 4, 6)]
    assert [[log[name] for name in figures] for log in logs] == [[line[name] for name in figures] for line in expected]
    assert (result.step, result.metrics) == (6, {"loss": lines[-1]["loss"]})
    assert [folder.resolve() for folder in checkpoints] == [Path("out/checkpoint-6").resolve()]
    sent = json.loads(Path("out/summary.json").read_text())["measured"]["bytes_sent_per_step"]
    assert (sent > 0) == (ranks == 2)


@pytest.mark.parametrize("form", ["plain", "selected", "transformed", "pandas"])
def test_a_dataset_trains_as_its_rows_do(config, rows, form):
    dataset = datasets.Dataset.from_list(rows)
    if form == "selected":
        dataset = datasets.Dataset.from_list(rows[::-1]).select(range(len(rows) - 1, -1, -1))
    if form == "transformed":
        wrong = datasets.Dataset.from_list([row | {"completion": row["completion"] + "?"} for row in rows])
        dataset = wrong.with_transform(lambda batch: batch | {"completion": [one[:-1] for one in batch["completion"]]})
    if form == "pandas":
        dataset = dataset.to_pandas()
    from_rows = shardwise.train(config, train_dataset=rows)
    from_dataset = shardwise.train(config, {"output_dir": Path("other")}, train_dataset=dataset)
    assert weights(from_dataset.final) == weights(from_rows.final)


def test_evaluate_gives_the_losses_that_training_has_reported(config, rows):
    sets = {"low": rows[:3], "high": rows[-3:]}
    result = shardwise.train(config, train_dataset=rows[3:-3], eval_dataset=sets)
    losses = shardwise.evaluate({"model": {"from": result.final}}, eval_dataset=sets, ranks=2)
    assert set(losses) == {"eval_loss", "eval_low_loss", "eval_high_loss"}
    assert losses == pytest.approx({name: result.metrics[name] for name in losses}, rel=1e-6)


def test_plan_is_that_of_the_program():
    options = ["--ranks", "8", "--hardware", "h100"]
    expected = json.loads(subprocess.check_output([PROGRAM, "plan", "llama_8b", "--json", *options]))
    plan = shardwise.plan("llama_8b", ranks=8, hardware="h100")
    assert plan.details == expected
    assert (plan.device_bytes, plan.predicted_step_s) == (expected["device_bytes"], expected["predicted_step_s"])
    assert "device arena" in str(plan)


def test_an_object_with_to_json_string_is_a_config(config):
    class Arguments:
        def to_json_string(self):
            return '{"learning_rate": 0.125}'

    assert shardwise.plan(config, Arguments()).config["optimizer"]["params"]["lr"] == 0.125


def test_a_run_shows_a_bar_unless_it_is_quiet(config, rows, capsys):
    shardwise.train(config, train_dataset=rows)
    shown = capsys.readouterr()
    assert "Trained 6 steps" in shown.out
    assert "6/6" in shown.err
    shardwise.train(config, {"output_dir": "other"}, train_dataset=rows, quiet=True)
    assert capsys.readouterr() == ("", "")


def test_a_warning_of_the_run_is_a_python_warning(config, rows):
    with pytest.warns(shardwise.RunWarning, match="warm-up"):
        shardwise.train(config, {"warmup_steps": 100}, train_dataset=rows)


def test_the_caller_loads_neither_the_library_nor_pytorch(config_file):
    Path("torch.py").write_text("raise SystemExit('torch is imported')")
    script = f"""
import sys, shardwise
shardwise.train({config_file!r})
assert "shardwise._core" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": "."}, check=True)


@pytest.mark.parametrize(
    ("more", "arguments", "message"),
    [
        ({"max_stepz": 3}, {"ranks": 2}, r"^config_2\.json: .*max_stepz"),
        ({"max_steps": {3}}, {}, "config_2.json: a value of type set"),
        (7, {}, "a config must be"),
        ({}, {"ranks": 0}, "ranks is 0"),
        ({}, {"train_dataset": [{"text": "a"}, "b"]}, r"train_dataset\[1\] must be a dict"),
        ({}, {"train_dataset": [{"input_ids": [1, 2]}, {"input_ids": [1, 999]}]}, r"^train_dataset\.jsonl.*line 2"),
        ({}, {"train_dataset": {"train": [], "test": []}}, "'train', 'test'"),
        ({}, {"train_dataset": "rows.jsonl"}, "Name files in the config"),
        ({}, {"train_dataset": iter([])}, "a list of rows"),
    ],
)
def test_bad_input_raises_an_error_that_names_it(config, rows, more, arguments, message):
    with pytest.raises(shardwise.InputError, match=message):
        shardwise.train(config, more, **{"train_dataset": rows} | arguments)
    assert not Path("out/final").exists()


def test_a_users_text_cannot_steer_the_terminal(config):
    with pytest.raises(shardwise.InputError) as raised:
        shardwise.train(config, {"data": {"train": "no\x1b[2Jfile"}})
    assert "2Jfile" in str(raised.value)
    assert "\x1b" not in str(raised.value)
