"""Whole jobs with PyTorch, as processes. bridge/ has the tests that two ranks can run within one process each."""

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[2]
TYPES = [
    *("gemma4_text", "gpt_oss", "deepseek_v3", "nemotron_h", "lfm2", "mamba2", "qwen3_5_text"),
    *("qwen3_moe", "gemma3", "jamba", "bart", "bloom", "bert"),
]


def output_of(*words, status=0):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_unlike_model_types_agree_with_pytorch(command):
    output = output_of(command, "run", "--ranks", 2, ROOT / "tests/python/bridge/model_types.py", *TYPES)
    assert f"{len(TYPES)} agrees" in output


def test_a_killed_run_resumes_on_other_ranks_with_the_same_bits(command, config_file):
    sizes = {"hidden_size": 16, "ffn_dim": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = {"model_type": "opt", "vocab_size": 257, "dropout": 0.1} | sizes
    config = json.loads(Path(config_file).read_text()) | {"model": model, "max_steps": 40, "save_steps": 3}
    Path(config_file).write_text(json.dumps(config))
    job = subprocess.Popen([command, "train", config_file, "--ranks", "2"], stdout=subprocess.DEVNULL)
    while not any(Path("out").glob("checkpoint-*[0-9]")):
        assert job.poll() is None
        time.sleep(0.01)
    for process in psutil.Process(job.pid).children(recursive=True):
        process.send_signal(signal.SIGKILL)
    job.wait()
    assert not Path("out/final").exists()

    undisturbed = subprocess.Popen([command, "train", config_file, "--set", "output_dir=whole"])
    output = output_of(command, "train", config_file, "--set", "recompute.level=4")
    assert undisturbed.wait() == 0
    assert "resuming" in output
    assert "run by PyTorch" in output
    assert Path("out/final/model.safetensors").read_bytes() == Path("whole/final/model.safetensors").read_bytes()


def test_the_vision_transformer_learns(command):
    output = output_of(command, "run", "--ranks", 2, ROOT / "examples/pytorch/vision_transformer.py", "vit")
    assert float(re.findall(r"eval_loss (\S+)", output)[-1]) < 0.2
    assert json.loads(Path("vit/final/config.json").read_text())["architectures"] == ["ViTForImageClassification"]
    assert "engine.load" in output_of(command, "export", "vit/checkpoint-8", "exported", status=2)


def test_the_policy_loss_falls():
    output = output_of(sys.executable, ROOT / "examples/pytorch/weighted_log_probabilities.py")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] - 0.05


def test_an_exception_between_steps_on_one_rank_ends_the_job(command):
    Path("script.py").write_text(
        "import sys, torch, shardwise\n"
        "model = torch.nn.Linear(2, 1)\n"
        "engine = shardwise.initialize(model, {}, loss=lambda m, x: m(x).sum(), example=torch.ones(1, 2))\n"
        "assert engine.rank == 0, sys.argv[1:]\n"
        "engine.step([torch.ones(1, 2)])\n"
    )
    output = output_of(command, "run", "--ranks", 2, "script.py", "--ranks", "own", status=1)
    assert "AssertionError: ['--ranks', 'own']" in output


@pytest.mark.parametrize("model", [{"model_type": "opt"}, {"model_type": "gpt2", "backend": "pytorch"}])
def test_without_pytorch_the_error_says_what_to_install(config, model):
    script = (
        "import importlib.metadata as m, json, sys, shardwise._library as library, shardwise._rank as rank\n"
        "real = m.version\n"
        "m.version = lambda name: real('missing-' + name)\n"
        "options = dict(ranks=1, hardware='', evaluation=False, host_bytes=None)\n"
        "rank.execute(rank.Job('plan', ['run.json'], options), print)"
    )
    Path("run.json").write_text(json.dumps(config | {"model": model}))
    assert "Run: pip install 'torch>=" in output_of(sys.executable, "-c", script, status=1)
