"""TRL's recipes: YAML, sets on the hub, packing and uploads. The hub is a stand-in, and its client is the real one."""

import io
import json
import random
import shutil
import threading
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl
from stand_in_hub import TOKEN, Hub

import shardwise

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
CARD = b"""---
configs:
- config_name: sums
  data_files: [{split: train, path: sums/train-*}, {split: test, path: sums/test-*}]
- {config_name: other, data_files: other/*}
---
"""
RECIPE = """
model_name_or_path: org/tiny
model_revision: chat
chat_template: "{% for m in messages %}<|im_start|>{{ m.role }}\\n{{ m.content }}<|im_end|>{% endfor %}\\
  {% if add_generation_prompt %}<|im_start|>assistant\\n{% endif %}"
eos_token: <|im_end|>
dataset_name: org/chats
dataset_config: sums
eval_strategy: epoch
use_liger: true
packing: true
packing_strategy: ffd
max_seq_length: 256
per_device_train_batch_size: 1
num_train_epochs: 1
learning_rate: 1e-3
save_strategy: no
output_dir: out
"""


def chats(first, end):
    return [
        {"messages": [{"role": "user", "content": f"{a}+1"}, {"role": "assistant", "content": str(a + 1)}]}
        for a in range(first, end)
    ]


def parquet(rows):
    file = io.BytesIO()
    datasets.Dataset.from_list(rows).to_parquet(file)
    return file.getvalue()


def log_of(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").open()]


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.fixture
def model():
    shutil.copytree(FIXTURES / "text/qwen", "tiny")
    size = len(transformers.AutoTokenizer.from_pretrained("tiny"))
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=size, initializer_range=0.5, **shape)
    ).save_pretrained("tiny")
    return "tiny"


@pytest.fixture
def hub(monkeypatch, tmp_path, model):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, value in {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
        }.items():
            monkeypatch.setenv(name, value)
        server.publish("org/tiny", files_in(model), branch="chat")
        parts = {
            "sums/train-0": chats(0, 20),
            "sums/train-1": chats(20, 40),
            "sums/test-0": chats(50, 54),
            "other/0": chats(60, 70),
        }
        server.publish(
            "org/chats", {f"{name}.parquet": parquet(rows) for name, rows in parts.items()} | {"README.md": CARD}
        )
        Path("recipe.yaml").write_text(RECIPE)
        yield server
        server.shutdown()


def test_a_recipe_takes_its_model_and_splits_from_the_hub_and_a_resume_keeps_their_commits(cli, hub):
    output = cli("train", "recipe.yaml", "--ranks", "2", "--save_steps", "1")
    assert "40 rows" in output and "4 rows" in output
    assert sorted(name for name in hub.downloads if "/" in name) == [
        "sums/test-0.parquet",
        "sums/train-0.parquet",
        "sums/train-1.parquet",
    ]

    for name, content in hub.revisions["org/chats", "main"].items():
        Path("downloaded", name).parent.mkdir(parents=True, exist_ok=True)
        Path("downloaded", name).write_bytes(content)
    cli(
        "train",
        "recipe.yaml",
        "--ranks",
        "2",
        "--dataset_name",
        "downloaded",
        "--model_name_or_path",
        "tiny",
        "--output_dir",
        "local",
    )
    assert log_of("local")[-1] == log_of("out")[-1] and "eval_loss" in log_of("out")[-1]

    hub.publish("org/chats", {"train.parquet": parquet(chats(0, 9))})
    assert "already finished" in cli("train", "recipe.yaml", "--ranks", "2")
    assert "could not be found on the hub" in cli(
        "train", "recipe.yaml", "--dataset_name", "org/absent", "--output_dir", "new", status=2
    )


def test_a_slice_a_fraction_and_kept_fields_choose_the_rows(cli, model):
    Path("rows.jsonl").write_text("".join(json.dumps(row | {"weight": 2}) + "\n" for row in chats(0, 40)))
    entry = {"path": "rows.jsonl", "fields": ["messages"]}
    config = {"model": {"from": model}, "train_batch_size": 1, "data": {"chat_template": "chatml"}}
    data = {
        "train": [entry | {"split": "train[:25%]"}, entry | {"split": "train[20:-4]", "fraction": 0.5}],
        "eval": entry | {"split": "train[-4:]"},
    }
    assert shardwise.train(config, {"data": data}, quiet=True).step == 10 + 8


def test_push_to_hub_uploads_final_with_a_card_and_tries_again_after_a_failure(cli, hub):
    push = ["train", "recipe.yaml", "--push_to_hub", "--hub_model_id", "org/tuned"]
    assert "hf auth login" in cli(*push, status=2)
    assert not Path("out/metrics.jsonl").exists()
    hub.publish("org/tuned", {"model.safetensors.index.json": b"{}", "notes.txt": b"mine"})
    hub.refuses_commits = True
    assert "The model is safe" in cli(*push, "--hub_token", TOKEN, status=1)
    hub.refuses_commits = False
    assert f"{hub.url}/org/tuned" in cli(*push, "--hub_token", TOKEN)

    uploaded = dict(hub.revisions["org/tuned", "main"])
    card = uploaded.pop("README.md").decode()
    assert uploaded == files_in("out/final") | {"notes.txt": b"mine"}
    assert 'base_model: "org/tiny"' in card and "org/chats" in card and str(Path.cwd()) not in card
    assert hub.created[-1].get("private") or hub.created[-1].get("visibility") == "private"
    assert not any(TOKEN.encode() in content for content in files_in("out").values())


@pytest.mark.parametrize(("backend", "count"), [("native", 1100), ("pytorch", 40)])
def test_packing_gives_the_bins_of_trl(model, backend, count):
    draw = random.Random(0)
    rows = [
        {"input_ids": [draw.randrange(200) for _ in range(draw.choice([2, 5, 9, 17, 30, 70]))]} for _ in range(count)
    ]
    bins = trl.pack_dataset(datasets.Dataset.from_list(rows), 64, "bfd")
    config = {
        "model": {"from": model, "backend": backend},
        "packing": True,
        "max_length": 64,
        "train_batch_size": 1,
        "data": {"shuffle": False},
    }
    shardwise.train(
        config,
        {"optimizer": {"type": "SGD", "params": {"lr": 1e-7}}, "output_dir": "out"},
        train_dataset=rows,
        quiet=True,
    )

    peer, expected = transformers.AutoModelForCausalLM.from_pretrained(model), []
    for packed in bins:
        parts = torch.tensor(packed["input_ids"]).split(packed["seq_lengths"])
        logits = torch.cat([peer(part[None, :-1]).logits[0] for part in parts])
        expected.append(torch.nn.functional.cross_entropy(logits, torch.cat([part[1:] for part in parts])).item())
    assert [line["loss"] for line in log_of("out")] == pytest.approx(expected, abs=1e-3)


def test_max_prompt_length_keeps_the_end_of_a_prompt(model):
    def losses(prompt, **keys):
        rows = [{"prompt_ids": prompt, "chosen_ids": [5, 6], "rejected_ids": [7]}]
        config = {
            "model_name_or_path": model,
            "beta": 0.5,
            "train_batch_size": 1,
            "learning_rate": 1e-2,
            "output_dir": f"run{len(prompt)}",
        }
        shardwise.train(config, keys, train_dataset=rows, quiet=True)
        return [line["loss"] for line in log_of(config["output_dir"])]

    assert losses([1, 2, 3, 4], max_prompt_length=2) == losses([3, 4]) != losses([2, 3, 4])


def test_generate_answers_conversations_with_tools_as_transformers_does(cli, model):
    Path(model, "chat_template.jinja").write_text(
        "{{ tools | tojson if tools }}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tool = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
    rows = [chats(1, 2)[0] | {"tools": [tool]}, {"messages": chats(2, 3)[0]["messages"][:1]}]
    Path("ask.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    lines = list(
        map(
            json.loads,
            cli("generate", "--model", model, "--conversations", "ask.jsonl", "--max-new-tokens", "6").splitlines(),
        )
    )

    tokenizer, peer = (
        kind.from_pretrained(model) for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    for row, line in zip(rows, lines, strict=True):
        inputs = tokenizer.apply_chat_template(
            row["messages"][:1], tools=row.get("tools"), add_generation_prompt=True, return_tensors="pt"
        )
        assert line["answer"] == tokenizer.decode(
            peer.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        )
    assert lines[0]["expected"] == rows[0]["messages"][1]
