"""Muon, Lion, SGD, 8-bit AdamW and parameter groups, against PyTorch in float64."""

import fnmatch
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardwise

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
EMULATED = Path(os.environ.get("TEST_PROGRAM", "") + "-emulated")
ROWS = [{"input_ids": [(7 * row + 3 * place**2) % 100 for place in range(20 + row % 7)]} for row in range(36)]
GROUPS = [{"match": "*.k_proj.*", "lr_factor": 0.25}, {"match": ["*.embed_tokens.*", "*norm*"], "weight_decay": 0.5}]
PARAMS = {
    "Muon": {"lr": 0.02, "adam_lr": 0.003, "eps": 1e-4, "weight_decay": 0.1},
    "Lion": {"lr": 0.001, "weight_decay": 0.1},
    "SGD": {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
    "AdamW": {"lr": 0.003, "eps": 1e-4, "weight_decay": 0.1},
}


def orthogonalised(matrices):
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalised(matrices.mT).mT
    x = matrices / matrices.norm(dim=(-2, -1), keepdim=True).clamp_min(1e-7)
    for _ in range(5):
        x = 3.4445 * x - 4.775 * x @ x.mT @ x + 2.0315 * x @ x.mT @ x @ x.mT @ x
    return x


def stepper(kind, name, weight, params):
    """A function that updates one tensor."""
    rules = [
        (pattern, group)
        for group in GROUPS
        for pattern in ([group["match"]] if "lr_factor" in group else group["match"])
    ]
    group = next((group for pattern, group in rules if fnmatch.fnmatch(name, pattern)), {})
    factor, decay = group.get("lr_factor", 1), group.get("weight_decay", params["weight_decay"] * (weight.dim() > 1))
    rate, momentum = factor * params["lr"], torch.zeros_like(weight)

    @torch.no_grad()
    def lion():
        weight.mul_(1 - rate * decay).sub_(rate * momentum.lerp(weight.grad, 0.1).sign())
        momentum.lerp_(weight.grad, 0.01)

    @torch.no_grad()
    def muon():
        rows, columns = weight.shape[-2:]
        scale = 0.2 * max(rows, columns) ** 0.5 if "adjust_lr_fn" in params else max(1, rows / columns) ** 0.5
        momentum.lerp_(weight.grad, 0.05)
        weight.mul_(1 - rate * decay).sub_(rate * scale * orthogonalised(weight.grad.lerp(momentum, 0.95)))

    if kind == "Lion":
        return lion
    if kind == "SGD":
        return torch.optim.SGD([weight], rate, momentum=0.8, nesterov=True, weight_decay=decay).step
    if kind == "Muon" and ".layers." in name and (weight.dim() == 2 or ".experts." in name):
        return muon
    return torch.optim.AdamW([weight], factor * params.get("adam_lr", params["lr"]), eps=1e-4, weight_decay=decay).step


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager").double()


def train_in_pytorch(kind, family, params):
    model, norms = load(FIXTURES / family / "model"), []
    steppers = [stepper(kind, name, weight, params) for name, weight in model.named_parameters()]
    for first in range(0, 36, 12):
        rows = [torch.tensor(row["input_ids"]) for row in ROWS[first : first + 12]]
        logits = torch.cat([model(row[None, :-1]).logits[0] for row in rows])
        torch.nn.functional.cross_entropy(logits, torch.cat([row[1:] for row in rows])).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item())
        for step in steppers:
            step()
        model.zero_grad()
    return norms, model.state_dict()


def config_for(kind, family="llama", **params):
    return {
        "model": {"from": str(FIXTURES / family / "model")},
        "optimizer": {"type": kind, "params": PARAMS.get(kind, PARAMS["AdamW"]) | params, "groups": GROUPS},
        "data": {"shuffle": False},
        "train_batch_size": 12,
        "train_micro_batch_size_per_gpu": 1,
        "output_dir": "run",
        "threads": 1,
    }


def check_run(kind, norms, weights):
    assert [
        json.loads(line)["grad_norm"] for line in Path("run/metrics.jsonl").read_text().splitlines()
    ] == pytest.approx(norms, rel=3e-4)
    errors = torch.cat(
        [(weight - weights[name]).abs().flatten() for name, weight in load("run/final").state_dict().items()]
    )
    # Where Lion's sum is nearly zero, rounding decides its sign.
    assert (errors.quantile(0.998) if kind == "Lion" else errors.max()) < 5e-5
    shutil.rmtree("run")


@pytest.mark.parametrize("kind", PARAMS)
def test_each_optimizer_agrees_with_pytorch_at_each_stage(kind):
    expected = train_in_pytorch(kind, "llama", PARAMS[kind])
    disk = {"offload_optimizer": {"device": "nvme", "nvme_path": ".", "nvme_ratio": 0.5}}
    for ranks, zero in [
        (1, {}),
        (2, {}),
        (3, {"stage": 1}),
        (4, {"stage": 2, "shard_ranks": 2}),
        (3, {"stage": 3} | disk),
    ]:
        shardwise.train(config_for(kind), {"zero_optimization": zero}, train_dataset=ROWS, ranks=ranks, quiet=True)
        check_run(kind, *expected)


@pytest.mark.parametrize("backend", ["native", "pytorch"])
def test_muon_takes_experts_one_by_one_and_leaves_convolutions_to_adamw(backend):
    family = "qwen3_5_moe_text"
    config = config_for("Muon", family, adjust_lr_fn="match_rms_adamw")
    more = {"zero_optimization": {"stage": 3}, "model": {"backend": backend}}
    shardwise.train(config, more, train_dataset=ROWS, ranks=2, quiet=True)
    check_run("Muon", *train_in_pytorch("Muon", family, config["optimizer"]["params"]))


@pytest.mark.skipif(not EMULATED.exists(), reason="there is no emulator")
def test_muon_agrees_on_two_emulated_gpus(monkeypatch):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    Path("run.json").write_text(json.dumps(config_for("Muon") | {"device": "cuda", "zero_optimization": {"stage": 3}}))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("PATH", os.defpath)  # for the MPI that the program was built with
    subprocess.run([EMULATED, "train", "run.json", "--ranks", "2", "--set", "data.train=rows.jsonl"], check=True)
    check_run("Muon", *train_in_pytorch("Muon", "llama", PARAMS["Muon"]))


def weights_after(first, second, ranks=(1, 1), **more):
    """Trains two steps with one optimizer, and a third with another."""
    shutil.rmtree("run", ignore_errors=True)
    keys = {
        "reproducible": True,
        "save_steps": 2,
        "zero_optimization": {"stage": 3},
        "optimizer": {"groups": None},
    } | more
    shardwise.train(config_for(first), keys, {"max_steps": 2}, train_dataset=ROWS, ranks=ranks[0], quiet=True)
    shardwise.train(config_for(second), keys, train_dataset=ROWS, ranks=ranks[1], quiet=True)
    return torch.cat([tensor.flatten() for tensor in load_file("run/final/model.safetensors").values()])


@pytest.mark.parametrize("kind", ["Muon", "Lion", "SGD", "AdamW8bit"])
def test_a_run_resumes_on_other_ranks_with_the_same_bits(kind):
    resumed = weights_after(kind, kind, ranks=(3, 2))
    keys = {"reproducible": True, "output_dir": "whole", "optimizer": {"groups": None}}
    shardwise.train(config_for(kind), keys, train_dataset=ROWS, quiet=True)
    assert resumed.equal(
        torch.cat([tensor.flatten() for tensor in load_file("whole/final/model.safetensors").values()])
    )


@pytest.mark.filterwarnings("ignore::shardwise.RunWarning")
def test_a_checkpoint_resumes_under_either_size_of_moments():
    exact = weights_after("AdamW", "AdamW")
    for kinds in [("AdamW", "AdamW8bit"), ("AdamW8bit", "AdamW")]:
        with pytest.raises(shardwise.InputError, match="resume_with_changes"):
            weights_after(*kinds)
        # With moments of zero, the third step would be off by more than half of the rate.
        assert 0 < (weights_after(*kinds, ranks=(2, 3), resume_with_changes=True) - exact).abs().mean() < 0.003 / 25


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optim": "adafactor"}, "adafactor.*has only"),
        ({"optimizer": {"type": "Lamb"}}, "Lamb.*has only"),
        ({"optimizer": {"params": {"momentum": 0.9}}}, "no use for it"),
        ({"optimizer": {"groups": [{"match": "wte"}]}}, "matches no trained tensor"),
        ({"optim": "adamw_8bit", "optimizer": {"type": "Muon"}}, "optim"),
    ],
)
def test_other_optimizers_and_keys_without_a_use_are_refused(config, rows, keys, message):
    with pytest.raises(shardwise.InputError, match=message):
        shardwise.train(config, keys, train_dataset=rows, quiet=True)


@pytest.mark.parametrize(
    ("name", "state"), [("paged_adamw_8bit", 2 + 1 / 16), ("adamw_torch", 8), ("lion_32bit", 4), ("sgd", 0)]
)
def test_the_plan_counts_the_state_of_the_trainers_optimizers(name, state):
    plan = shardwise.plan({"model": {"model_type": "gpt2"}, "optim": name}).details
    assert plan["device"]["optimizer"] == pytest.approx(state * plan["parameters"], rel=1e-3)
