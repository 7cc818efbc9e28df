"""What transformers and PEFT make of our results for experts, DeltaNet and models that also read images."""

import json
import shutil
import subprocess
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardwise

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
ROWS = [{"input_ids": [(7 * row + 3 * place**2) % 100 for place in range(70 + row)]} for row in range(4)]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
NAMES = ["qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma3", "mistral3"]


def load(folder):
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, report = kind.from_pretrained(folder, experts_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"]
    return model


def loss_of(model):
    with torch.no_grad():
        logits = torch.cat([model(input_ids=torch.tensor([row["input_ids"][:-1]])).logits[0] for row in ROWS])
    targets = torch.tensor([token for row in ROWS for token in row["input_ids"][1:]])
    return torch.nn.functional.cross_entropy(logits, targets).item()


def train(model, **more):
    """Returns the trained model's loss."""
    config = {"model": model, "train_batch_size": 2, "max_steps": 3, "optimizer": {"params": {"lr": 0.02}}}
    shardwise.train(config, {"output_dir": "run", "save_steps": 3} | more, train_dataset=ROWS, quiet=True)
    trained = {"model": {"from": "run/final"}, "output_dir": "eval"}
    return shardwise.evaluate(trained, eval_dataset=ROWS, quiet=True)["eval_loss"]


def copy_source(name):
    shutil.copytree(FIXTURES / name / "model", "source")
    if name != "qwen3_moe":
        Path("source/preprocessor_config.json").write_text('{"patch_size": 2}')
    return {"from": "source"}


def check_has_all_of_source(folder):
    source, result = (load_file(f"{one}/model.safetensors") for one in ("source", folder))
    assert {name: tensor.shape for name, tensor in result.items()} == {name: t.shape for name, t in source.items()}
    for name, tensor in source.items():
        if any(part in name for part in ("visual", "vision", "projector", "mtp")):
            assert result[name].dtype == tensor.dtype
            assert result[name].equal(tensor)
    assert {file.name for file in Path(folder).iterdir()} >= {file.name for file in Path("source").iterdir()}


@pytest.mark.parametrize("name", NAMES)
def test_final_and_an_exported_checkpoint_have_all_of_their_source(name, command):
    loss = train(copy_source(name))
    assert loss_of(load("run/final")) == pytest.approx(loss, rel=1e-5)
    check_has_all_of_source("run/final")
    subprocess.run([command, "export", "run/checkpoint-3", "exported"], check=True)
    check_has_all_of_source("exported")
    assert Path("exported/model.safetensors").read_bytes() == Path("run/final/model.safetensors").read_bytes()


@pytest.mark.parametrize("name", NAMES)
def test_peft_loads_the_adapter_and_a_merged_folder_computes_the_same(name, command):
    loss = train(copy_source(name), lora={"r": 2} | ({"target_parameters": EXPERTS} if "moe" in name else {}))
    assert loss < loss_of(load("source")) - 0.02
    assert loss_of(peft.PeftModel.from_pretrained(load("source"), "run/final")) == pytest.approx(loss, rel=1e-5)
    subprocess.run([command, "export", "--merge", "run/final", "merged"], check=True)
    assert loss_of(load("merged")) == pytest.approx(loss, rel=1e-5)
    check_has_all_of_source("merged")


@pytest.mark.parametrize("name", NAMES[:3])
def test_a_fresh_model_generates_the_greedy_text_of_transformers(name, command):
    stored = json.loads((FIXTURES / name / "model/config.json").read_text())
    sizes = {key: value for key, value in stored.get("text_config", stored).items() if value is not None}
    if name == "qwen3_5_moe":
        del sizes["intermediate_size"]
    train(sizes | {"model_type": name, "vocab_size": 257, "eos_token_id": 256, "initializer_range": 0.3})
    shutil.copy(FIXTURES / "runs-358b838/base/tokenizer.json", "run/final")
    prompt = "A prompt that is long enough to fill one chunk of DeltaNet, and a little of another."
    words = [command, "generate", "--model", "run/final", "--prompt", prompt, "--max-new-tokens", "20"]
    ids = load("run/final").generate(torch.tensor([list(prompt.encode())]), max_new_tokens=20, do_sample=False)[0]
    expected = bytes(token for token in ids.tolist() if token < 256).decode(errors="replace")
    found = subprocess.run(words, capture_output=True, check=True).stdout.decode()
    assert len(set(expected[len(prompt) :])) > 5
    assert found.replace("\ufffd", "") == expected.replace("\ufffd", "") + "\n"


def test_a_key_of_the_text_model_is_set_within_text_config():
    source = copy_source("qwen3_5_moe")
    with pytest.raises(shardwise.InputError, match=r"model\.text_config\.output_router_logits"):
        train(source | {"output_router_logits": True})
    train(source | {"text_config": {"output_router_logits": True}})
    metrics = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert metrics["aux_loss"] > 1
    assert 0.4 <= metrics["experts_in_use"] <= 1 <= metrics["expert_peak_load"] <= 2.5


def test_lora_on_the_names_of_experts_is_refused_with_the_key_that_adapts_them():
    with pytest.raises(shardwise.InputError, match=r'target_parameters to \["experts.down_proj", ?"experts.gate_up'):
        train(copy_source("qwen3_5_moe"), lora={"target_modules": ["gate_up_proj"]})
