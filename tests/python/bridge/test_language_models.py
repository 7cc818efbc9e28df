"""model.backend pytorch, against plain PyTorch. model_types.py does the same for many types under one strategy."""

import json
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import LIMITS, differences, run_config, state_of, tiny_model, train_plainly, unequal_rows
from torch.nn.functional import cross_entropy

import shardwise
from shardwise._bridge import footprint, stand_ins
from shardwise._bridge.language import group_rows

ROWS = unequal_rows(32)
load = transformers.AutoModelForCausalLM.from_pretrained


def source(ranks, model_type, **changes):
    ranks.once(lambda: tiny_model(model_type, **changes).save_pretrained("source"))
    return load("source")


def train(output_dir="run", **changes):
    shardwise.train(run_config("source", output_dir), changes, train_dataset=ROWS, quiet=True)
    return [json.loads(line) for line in Path(output_dir, "metrics.jsonl").read_text().splitlines()]


def command(*arguments):
    """Outside the job of the two ranks."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("OMPI_", "PMIX_"))}
    program = Path(sys.executable).with_name("shardwise")
    subprocess.run([program, *arguments], env=environment, check=True, stdin=subprocess.DEVNULL)


def check_agrees(figures, trained, model, **options):
    start = state_of(model)
    errors = differences(figures, train_plainly(model, ROWS, **options), state_of(trained), state_of(model), start)
    assert all(errors[key] <= limit for key, limit in LIMITS.items()), errors


def loss_of(model):
    rows = [torch.tensor(row["input_ids"]) for row in ROWS]
    with torch.no_grad():
        logits = torch.cat([model.eval()(input_ids=ids[None, :-1]).logits[0] for ids in rows])
    return cross_entropy(logits, torch.tensor([label for row in ROWS for label in row["labels"][1:]])).item()


RESIDENT = {"offload_optimizer": {"device": "none"}, "offload_param": {"device": "none"}}
ON_DISK = {name: {"device": "nvme", "nvme_path": "."} for name in RESIDENT}
STRATEGIES = {
    "stage 0": {"zero_optimization": RESIDENT | {"stage": 0}, "accumulation_wave": 1},
    "stage 1": {"zero_optimization": RESIDENT | {"stage": 1}, "tensor_fusion": False},
    "stage 2": {"zero_optimization": RESIDENT | {"stage": 2}, "recompute": {"level": 4}},
    "groups": {"zero_optimization": {"shard_ranks": 1}},
    "disk": {"zero_optimization": ON_DISK},
    "a budget of tokens": {"micro_batch_tokens": 40},
    "auto": {"strategy": "auto", "train_micro_batch_size_per_gpu": None, "recompute": None, "accumulation_wave": None},
}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_experts_with_a_routers_loss_and_weight_decay_agree_under_every_strategy(ranks, strategy):
    model = source(ranks, "qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.1, tie_word_embeddings=True)
    figures = train(optimizer={"params": {"weight_decay": 0.5}}, **STRATEGIES[strategy])
    check_agrees(figures, load("run/final"), model, weight_decay=0.5)
    assert figures[0]["aux_loss"] > 1


def test_the_comparison_sees_a_gradient_that_is_a_little_off(ranks):
    model = source(ranks, "gemma2")
    figures = train()
    model.model.layers[0].mlp.up_proj.weight.register_hook(lambda gradient: 1.05 * gradient)
    with pytest.raises(AssertionError, match="weights"):
        check_agrees(figures, load("run/final"), model)


@pytest.mark.parametrize("model_type", ["gemma2", "phi"])  # with the built-in head, and with the model's own
@pytest.mark.parametrize("frozen", [["*.embed_tokens.*", "*.layers.[01].*"], ["model.*"]])
def test_frozen_tensors_stay_as_they_are(ranks, model_type, frozen):
    from fnmatch import fnmatch

    model = source(ranks, model_type, tie_word_embeddings=False)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not any(fnmatch(name, pattern) for pattern in frozen)
    check_agrees(train(freeze=frozen), load("run/final"), model)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_come_near_fp32(ranks, precision):
    expected = train_plainly(source(ranks, "gemma2"), ROWS)
    figures = train(
        **{precision: {"enabled": True}}
        | ({"fp16": {"enabled": True, "loss_scale": 64}} if precision == "fp16" else {})
    )
    for found, wanted in zip(figures, expected, strict=True):
        assert found["loss"] == pytest.approx(wanted["loss"], rel=2e-3)
        assert found["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=3e-2)


def test_with_dropout_the_bits_depend_neither_on_waves_nor_on_recompute(ranks):
    source(ranks, "opt", dropout=0.2, attention_dropout=0.2, layerdrop=0.3)
    plain = {"reproducible": True, "recompute": {"layers": None, "level": 0}, "accumulation_wave": 1}
    train("plain", **plain)
    train("other", reproducible=True, recompute={"layers": None, "level": 4})
    train("seed", **plain, seed=1)
    weights = [Path(name, "final/model.safetensors").read_bytes() for name in ("plain", "other", "seed")]
    assert weights[0] == weights[1] != weights[2]


EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.mark.parametrize(
    ("model_type", "lora"),
    [
        ("gpt_oss", {"target_parameters": EXPERTS}),
        ("qwen3_moe", {"target_parameters": EXPERTS[::-1], "target_modules": ["q_proj"]}),
        ("gemma2", {"modules_to_save": ["lm_head"], "use_rslora": True}),
        ("gpt2", {}),
        ("mamba2", {}),
    ],
)
def test_an_adapter_goes_on_as_under_peft(ranks, model_type, lora):
    source(ranks, model_type)
    train("first", lora={"r": 4} | lora)
    figures = train(lora={"from": "first/final"})
    first = peft.PeftModel.from_pretrained(load("source"), "first/final", is_trainable=True)
    assert all(tensor.any() for name, tensor in first.state_dict().items() if "lora_B" in name)
    check_agrees(figures, peft.PeftModel.from_pretrained(load("source"), "run/final"), first)


@pytest.mark.parametrize(("model_type", "lora"), [("gpt_oss", {"target_parameters": EXPERTS}), ("gpt2", {})])
def test_a_merged_qlora_adapter_scores_what_the_run_reported(ranks, model_type, lora):
    plain = source(ranks, model_type)
    config = run_config("source", "run", lora={"r": 4} | lora, quantization="nf4")
    overlap = {"data": {"eval_overlap": "keep"}}
    result = shardwise.train(config, overlap, train_dataset=ROWS[:16], eval_dataset=ROWS, quiet=True)
    ranks.once(lambda: command("export", "--merge", "run/final", "merged"))
    assert loss_of(load("merged")) == pytest.approx(result.metrics["eval_loss"], rel=1e-5)
    unrounded = loss_of(peft.PeftModel.from_pretrained(plain, "run/final"))
    assert unrounded != pytest.approx(result.metrics["eval_loss"], rel=1e-5)


def test_final_and_an_export_have_every_tensor_and_file_of_the_source(ranks):
    def save():
        tiny_model("gemma3").save_pretrained("source")
        tensors = load_file("source/model.safetensors") | {"mtp.table": torch.arange(6)}
        save_file(tensors, "source/model.safetensors", {"format": "pt"})
        Path("source/preprocessor_config.json").write_text("{}")
        Path("source/pytorch_model.bin").write_text("stale")

    ranks.once(save)
    with pytest.raises(shardwise.InputError, match=r"mtp\.table"):
        train()
    train(model={"ignore_weights": "mtp.*"}, save_steps=2, optimizer={"params": {"weight_decay": 0.5}})
    ranks.once(lambda: command("export", "run/checkpoint-2", "exported"))
    before, after, exported = (load_file(f"{name}/model.safetensors") for name in ("source", "run/final", "exported"))
    assert before.keys() == after.keys() == exported.keys()
    assert all(after[name].equal(exported[name]) for name in after)
    assert all(before[name].equal(after[name]) != ("language_model" in name) for name in before)
    for folder in ("run/final", "exported"):
        names, source_names = ({file.name for file in Path(one).iterdir()} for one in (folder, "source"))
        assert names == source_names - {"pytorch_model.bin"}
    found = shardwise.evaluate({"model": {"from": "run/checkpoint-2"}}, eval_dataset=ROWS, quiet=True)
    assert found["eval_loss"] == pytest.approx(loss_of(load("run/final")), rel=1e-5)


def test_experts_in_mxfp4_are_read_as_transformers_reads_them(ranks):
    def save():
        tiny_model("gpt_oss", intermediate_size=32).save_pretrained("source")
        tensors = load_file("source/model.safetensors")
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(121, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
        save_file(tensors, "source/model.safetensors", {"format": "pt"})
        config = json.loads(Path("source/config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
        Path("source/config.json").write_text(json.dumps(config))

    ranks.once(save)
    model = load("source", quantization_config=transformers.Mxfp4Config(dequantize=True), dtype=torch.float32)
    check_agrees(train(), load("run/final"), model.float())


def test_a_fresh_model_has_its_own_initialisation_and_loads_in_transformers():
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = {"model_type": "mixtral", "vocab_size": 150, "num_key_value_heads": 2, "initializer_range": 0.05} | sizes
    config = run_config("", "run", model=model, recompute={}, optimizer={"params": {"lr": 1e-7}})
    config["data"]["eval_overlap"] = "keep"
    result = shardwise.train(config, train_dataset=ROWS[:16], eval_dataset=ROWS, quiet=True)
    trained = load(result.final)
    assert loss_of(trained) == pytest.approx(result.metrics["eval_loss"], rel=1e-5)
    for name, tensor in trained.state_dict().items():
        wanted = (1, 0) if "norm" in name else (0, 0.05)
        assert (tensor.mean().item(), tensor.std().item()) == pytest.approx(wanted, abs=0.01), name
    first, second = (layer.self_attn.q_proj.weight for layer in trained.model.layers)
    assert not torch.allclose(first, second, atol=0.01)
    assert "model.layers.0.block_sparse_moe.experts.0.w1.weight" in load_file(result.final / "model.safetensors")


def test_a_folders_own_code_runs_only_when_it_is_trusted(ranks, monkeypatch):
    def add_code():
        Path("source/own.py").write_text(
            "import pathlib, transformers\n"
            f"pathlib.Path({str(Path.cwd() / 'has_run')!r}).touch()\n"
            "class OwnConfig(transformers.Gemma2Config):\n    model_type = 'own'\n"
            "class Own(transformers.Gemma2ForCausalLM):\n    config_class = OwnConfig\n"
        )
        names = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
        config = json.loads(Path("source/config.json").read_text()) | {"model_type": "own", "auto_map": names}
        Path("source/config.json").write_text(json.dumps(config))

    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(Path.cwd() / "modules"))
    model = source(ranks, "gemma2")
    ranks.once(add_code)
    with pytest.raises(shardwise.InputError, match=r"model\.trust_remote_code"):
        train()
    assert not Path("has_run").exists()
    ranks.once(lambda: None)
    figures = train(trust_remote_code=True)
    assert Path("has_run").exists()
    assert Path("run/final/own.py").exists()
    check_agrees(figures, transformers.Gemma2ForCausalLM.from_pretrained("run/final"), model)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("roberta", {"is_decoder": False}, r"tokens after it.*model\.is_decoder"),
        ("gemma3n_text", {"altup_coef_clip": 0.01}, r"writes to its own parameter .*altup"),
        ("bamba", {"z_loss_coefficient": 0.01}, "a loss of its own"),
        ("gemma2", {"hiden_size": 8}, r"Did you mean model\.hidden_size"),
        ("gemma2", {"intermediate_size": 16}, "shape"),
        ("mixtral", {"intermediate_size": 16}, "shape"),
        ("gemma2", {"model_type": "gema2"}, "Did you mean gemma2"),
        ("gemma2", {"tie_word_embeddings": False}, r"lack lm_head\.weight"),
        ("phi", {"tie_word_embeddings": True}, "ties them"),
        ("gemma2", {"architectures": ["Gemma2ForTokenClassification"]}, "no causal language model"),
        ("gemma2", {"quantization_config": {"quant_method": "gptq"}}, "quantised with gptq"),
        ("gemma2", {"backend": "native"}, "shardwise has only"),
    ],
)
def test_what_would_go_wrong_is_refused_by_name(ranks, model_type, changes, message):
    source(ranks, model_type)
    with pytest.raises(shardwise.InputError, match=message):
        train(model=changes)
    assert not Path("run/final").exists()


def test_groups_of_rows_keep_within_their_room():
    generator = torch.Generator().manual_seed(0)
    for _ in range(200):
        lengths = torch.randint(
            1, 50, (int(torch.randint(1, 12, (), generator=generator)),), generator=generator
        ).tolist()
        room = sum(lengths) + int(torch.randint(100, (), generator=generator))
        groups = group_rows(lengths, room, most_padding=1000)
        assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
        assert all(lengths[group[0]] == max(lengths[row] for row in group) for group in groups)
        assert sum(lengths[group[0]] * len(group) for group in groups) <= room
        assert len(groups) == 1 or room < max(lengths) * len(lengths)


@pytest.mark.parametrize(("model_type", "level"), [("gemma4_text", 0), ("qwen3_moe", 4)])
def test_fake_tensors_measure_what_real_ones_do(ranks, monkeypatch, model_type, level):
    source(ranks, model_type)
    config = run_config("source", "run", recompute={"level": level}, data={"train": "random", "sequence_length": 50})
    real = shardwise.plan(config).details
    monkeypatch.setattr(footprint, "QUICKER_THAN_FAKES", 0)
    monkeypatch.setattr(stand_ins, "Windows", None)
    fake = shardwise.plan(config).details
    assert fake["device"]["activations"] == pytest.approx(real["device"]["activations"], rel=0.03)
    assert fake["flops_per_token"] == real["flops_per_token"]


def test_the_plan_counts_a_model_as_its_built_in_family_does(ranks):
    source(ranks, "llama")
    config = run_config("source", "run", data={"train": "random", "sequence_length": 50}, recompute={"level": 0})
    bridged, recomputed, native = (
        shardwise.plan(config, changes).details
        for changes in ({}, {"recompute": {"level": 4}}, {"model": {"backend": "native"}})
    )
    assert bridged["parameters"] == native["parameters"]
    assert bridged["flops_per_token"] == pytest.approx(native["flops_per_token"], rel=0.02)
    assert bridged["device"]["activations"] > native["device"]["activations"] > recomputed["device"]["activations"]
