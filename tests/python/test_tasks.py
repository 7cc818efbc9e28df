"""DPO, reward models and classifiers, against PyTorch in float64 and against TRL's own trainers."""

import copy
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl
from torch.nn.functional import cross_entropy, logsigmoid

import shardwise

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
EMULATED = Path(os.environ.get("TEST_PROGRAM", "") + "-emulated")
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
RATE, STEPS, BATCH = 3e-3, 3, 6
KEYS = {
    "dpo": {"beta": 0.3, "loss_type": ["sigmoid", "hinge", "ipo", "sft"], "loss_weights": [1, 0.5, 0.1, 0.2]},
    "reward": {"center_rewards_coefficient": 0.05},
    "classification": {},
    "regression": {},
}
OFFLOAD = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
STRATEGIES = {
    "plain": (1, {"share_prefixes": False, "train_micro_batch_size_per_gpu": 3}),
    "shared": (2, {"share_prefixes": True, "zero_optimization": {"stage": 2}, "train_micro_batch_size_per_gpu": 3}),
    "waves": (3, {"zero_optimization": OFFLOAD, "train_micro_batch_size_per_gpu": 1, "accumulation_wave": 2}),
    "packed": (4, {"zero_optimization": {"stage": 1}, "micro_batch_tokens": 200, "recompute": {"level": 4}}),
}


def make_rows(task, count=BATCH * STEPS):
    draw = random.Random(1)
    system = draw.choices(range(1, 100), k=17)
    rows = []
    for number in range(count):
        prompt, chosen, rejected = (draw.choices(range(1, 100), k=draw.randint(1, 12)) for _ in range(3))
        prompt = system + prompt if number % 5 else prompt
        rejected = rejected if number % 4 else chosen[:1] + rejected
        if task == "dpo":
            rows.append({"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected})
        elif task == "reward":
            rows.append({"chosen_ids": prompt + chosen, "rejected_ids": prompt + rejected, "margin": number % 3 / 4})
        else:
            padding = [0] * (number % 3 == 0)
            rows.append({"input_ids": prompt + chosen + padding, "label": number % 3 / (1 + (task == "regression"))})
    return rows


def load(task, folder, **more):
    kind = transformers.AutoModelForCausalLM if task == "dpo" else transformers.AutoModelForSequenceClassification
    model, report = kind.from_pretrained(folder, output_loading_info=True, experts_implementation="eager", **more)
    assert more or not (report["missing_keys"] or report["unexpected_keys"])
    return model.double().eval()


def make_source(task, family):
    torch.manual_seed(0)
    labels = {} if task == "dpo" else {"num_labels": 3 if task == "classification" else 1}
    folder = FIXTURES / family / "model"
    if family == "gpt2":  # The fixtures of GPT-2 have too few positions.
        folder, config = "gpt2", transformers.GPT2Config(vocab_size=101, n_embd=16, n_layer=2, n_head=2)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    load(task, folder, **labels).float().save_pretrained("source")
    return load(task, "source")


def logits_of(model, ids):
    return model(torch.tensor([ids])).logits[0]


def dpo_loss(model, start, rows):
    def log_probability(one, row, side):
        logits = logits_of(one, row["prompt_ids"] + row[side])[len(row["prompt_ids"]) - 1 : -1]
        return -cross_entropy(logits, torch.tensor(row[side]), reduction="sum")

    sides = "chosen_ids", "rejected_ids"
    now, before = (
        torch.stack([torch.stack([log_probability(one, row, side) for side in sides]) for row in rows])
        for one in (model, start)
    )
    lengths = torch.tensor([[len(row[side]) for side in sides] for row in rows])
    ratios, beta = now - before.detach(), KEYS["dpo"]["beta"]
    margins = -beta * ratios.diff()
    ipo = (-(ratios / lengths).diff() - 1 / (2 * beta)) ** 2
    terms = -logsigmoid(margins).mean(), (1 - margins).relu().mean(), ipo.mean(), -now[:, 0].sum() / lengths[:, 0].sum()
    return sum(weight * term for weight, term in zip(KEYS["dpo"]["loss_weights"], terms, strict=True))


def loss_of(task, model, start, rows):
    if task == "dpo":
        return dpo_loss(model, start, rows)
    if task == "reward":
        chosen, rejected = (
            torch.cat([logits_of(model, row[f"{s}_ids"]) for row in rows]) for s in ("chosen", "rejected")
        )
        margins = torch.tensor([row["margin"] for row in rows])
        return (0.05 * (chosen + rejected) ** 2 - logsigmoid(chosen - rejected - margins)).mean()
    logits = torch.stack([logits_of(model, row["input_ids"]) for row in rows])
    labels = torch.tensor([row["label"] for row in rows])
    return (logits[:, 0] - labels).square().mean() if task == "regression" else cross_entropy(logits, labels.long())


def train_in_pytorch(task, model, rows):
    """Returns each step's loss and gradient norm."""
    start, figures = copy.deepcopy(model), []
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=RATE, eps=1e-4, weight_decay=0)
    for step in range(STEPS):
        loss = loss_of(task, model, start, rows[step * BATCH : (step + 1) * BATCH])
        loss.backward()
        figures += [loss.item(), torch.nn.utils.clip_grad_norm_(weights, 1).item()]
        optimizer.step()
        optimizer.zero_grad()
    return figures


def config_for(task):
    return KEYS[task] | {
        "task": "classification" if task == "regression" else task,
        "model": {"from": "source"},
        "data": {"shuffle": False},
        "train_batch_size": BATCH,
        "max_steps": STEPS,
        "optimizer": {"params": {"lr": RATE, "eps": 1e-4}},
        "output_dir": "run",
        "threads": 1,
    }


def logged(*names, folder="run"):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines for name in names if name in line]


def check_run(expected, model, result):
    assert logged("loss", "grad_norm") == pytest.approx(expected, rel=2e-4)
    theirs = model.state_dict()
    for name, weight in result.state_dict().items():
        assert (weight - theirs[name]).abs().max() < RATE / 50, name


@pytest.mark.parametrize("task", KEYS)
def test_each_task_agrees_with_pytorch_under_each_strategy(task):
    rows, model = make_rows(task), make_source(task, "llama")
    expected = train_in_pytorch(task, model, rows)
    for ranks, strategy in STRATEGIES.values():
        shutil.rmtree("run", ignore_errors=True)
        shardwise.train(config_for(task), strategy, train_dataset=rows, ranks=ranks, quiet=True)
        check_run(expected, model, load(task, "run/final"))


@pytest.mark.parametrize(
    ("task", "family", "backend"),
    [
        ("dpo", "gemma3_text", "native"),
        ("dpo", "qwen3_5_moe_text", "native"),
        ("reward", "gpt2", "native"),
        ("classification", "gpt_neox", "native"),
        ("classification", "qwen3_5", "native"),
        ("classification", "bert", "native"),
        ("dpo", "llama", "pytorch"),
        ("reward", "llama", "pytorch"),
    ],
)
def test_other_families_and_bridged_models_agree_too(task, family, backend):
    rows, model = make_rows(task), make_source(task, family)
    expected = train_in_pytorch(task, model, rows)
    more = {"model": {"backend": backend}, "zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": 3}
    shardwise.train(config_for(task), more, train_dataset=rows, ranks=2, quiet=True)
    check_run(expected, model, load(task, "run/final"))


@pytest.mark.skipif(not EMULATED.exists(), reason="there is no emulator")
@pytest.mark.parametrize(
    ("task", "family"), [("dpo", "qwen3_5_moe_text"), ("reward", "llama"), ("classification", "bert")]
)
def test_each_task_agrees_on_the_emulated_gpu(task, family, monkeypatch):
    rows, model = make_rows(task), make_source(task, family)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("run.json").write_text(json.dumps(config_for(task) | {"device": "cuda", "train_micro_batch_size_per_gpu": 3}))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    subprocess.run([EMULATED, "train", "run.json", "--set", "data.train=rows.jsonl"], check=True)
    check_run(train_in_pytorch(task, model, rows), model, load(task, "run/final"))


@pytest.mark.parametrize(("task", "family"), [("dpo", "llama"), ("reward", "llama"), ("classification", "bert")])
def test_a_run_with_lora_resumes_on_other_ranks_without_its_cache(task, family):
    rows, base = make_rows(task), make_source(task, family)
    kind = "CAUSAL_LM" if task == "dpo" else "SEQ_CLS"
    model = peft.get_peft_model(
        base, peft.LoraConfig(task_type=kind, target_modules="all-linear", init_lora_weights=False)
    )
    model.peft_config["default"].init_lora_weights = True
    model.float().save_pretrained("adapter")
    expected = train_in_pytorch(task, model.double().eval(), rows)
    config = config_for(task) | {"lora": {"from": "adapter"}, "train_micro_batch_size_per_gpu": 3, "save_steps": 1}
    shardwise.train(config, {"max_steps": 1}, train_dataset=rows, quiet=True)
    shutil.rmtree("cache")
    shardwise.train(config, {"zero_optimization": {"stage": 3}}, train_dataset=rows, ranks=2, quiet=True)
    check_run(expected, model, peft.PeftModel.from_pretrained(load(task, "source"), "run/final").double())


def test_a_pair_that_is_larger_than_a_chunk_of_logits_agrees():
    draw = random.Random(0)
    rows = make_rows("dpo")
    rows[1] |= {side: draw.choices(range(100), k=170) for side in ("chosen_ids", "rejected_ids")}
    model = make_source("dpo", "llama")
    shardwise.train(config_for("dpo"), {"train_micro_batch_size_per_gpu": 2}, train_dataset=rows, quiet=True)
    check_run(train_in_pytorch("dpo", model, rows), model, load("dpo", "run/final"))


def test_an_interrupted_reference_pass_goes_on_and_other_weights_get_their_own(capsys):
    make_source("dpo", "llama")

    def reference_line(output, **more):
        config = config_for("dpo") | {"output_dir": output, "reproducible": True, "train_micro_batch_size_per_gpu": 3}
        shardwise.train(config, more, train_dataset=make_rows("dpo"))
        return next(line for line in "".join(capsys.readouterr()).splitlines() if line.startswith("reference"))

    assert "18 pairs to score, 0 found" in reference_line("whole")
    [scores] = Path("cache").glob("*.scores")
    scores.write_text("\n".join(scores.read_text().split("\n")[:9])[:-3])
    assert "11 pairs to score, 7 found" in reference_line("run")
    assert logged("loss", "grad_norm") == logged("loss", "grad_norm", folder="whole")
    assert "18 pairs to score" in reference_line("other", model={"from": "whole/final"})


def make_text_model(tokenizer_name, folder, seed=0):
    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / "text" / tokenizer_name)
    tokenizer.chat_template = TEMPLATE
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    is_bert = tokenizer_name == "bert"
    kind = transformers.BertForMaskedLM if is_bert else transformers.LlamaForCausalLM
    torch.manual_seed(seed)
    kind(kind.config_class(vocab_size=len(tokenizer), initializer_range=0.5, **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


WORDS = [("The sky is", " blue.", " green, I think."), ("Où est-ce", " ici", " là"), ("Say", "ing it", " it " * 40)]
PAIRS = {
    "text": [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in WORDS],
    "implicit text": [{"chosen": p + c, "rejected": p + r} for p, c, r in WORDS],
    "turns": [{"prompt": turns(p), "chosen": turns(p, c)[1:], "rejected": turns(p, r)[1:]} for p, c, r in WORDS],
    "implicit turns": [{"chosen": turns(p, "So?", p, c), "rejected": turns(p, "So?", p, r)} for p, c, r in WORDS],
}


@pytest.mark.parametrize("form", PAIRS)
@pytest.mark.parametrize("tokenizer", ["smol", "llama3"])
def test_text_and_conversations_give_the_losses_of_trl(form, tokenizer):
    make_text_model(tokenizer, "model")
    make_text_model(tokenizer, "reference", seed=1)
    rows = datasets.Dataset.from_list(PAIRS[form])
    limit = 24 if "text" in form else 1024
    common = {"use_cpu": True, "bf16": False, "report_to": "none", "per_device_eval_batch_size": 3, "max_length": limit}
    data = {"train_dataset": rows, "eval_dataset": rows}
    reference = transformers.AutoModelForCausalLM.from_pretrained("reference")
    theirs = trl.DPOTrainer("model", reference, trl.DPOConfig(**common), **data).evaluate()
    config = {"task": "dpo", "model": {"from": "model", "reference": "reference"}, "max_length": limit}
    ours = shardwise.evaluate(config, eval_dataset=PAIRS[form], quiet=True)
    for name in ("loss", "logps/chosen", "logps/rejected", "rewards/chosen", "rewards/margins", "rewards/accuracies"):
        assert ours[f"eval_{name}"] == pytest.approx(theirs[f"eval_{name}"], rel=1e-4), name

    trainer = trl.RewardTrainer("model", trl.RewardConfig(**common), **data)
    theirs = trainer.evaluate()
    trainer.save_model("rewards")
    config = {"task": "reward", "model": {"from": "rewards"}, "max_length": limit}
    ours = shardwise.evaluate(config, eval_dataset=PAIRS[form], quiet=True)
    for name in ("loss", "accuracy", "margin", "mean_reward"):
        assert ours[f"eval_{name}"] == pytest.approx(theirs[f"eval_{name}"], rel=1e-4), name


@pytest.mark.parametrize(("name", "lora"), [("bert", False), ("bert", True), ("smol", True)])
def test_a_fresh_classifier_learns_named_labels_and_predicts_what_transformers_does(name, lora):
    tokenizer = make_text_model(name, "model")
    rows = [
        {"text": f"{word} " * (1 + number), "text_pair": "and so on " * number, "label": word}
        for number in range(8)
        for word in ("yes", "no", "maybe")
    ]
    config = {"task": "classification", "model": {"from": "model"}, "max_length": 20, "output_dir": "run"}
    training = {"max_steps": 40, "optimizer": {"params": {"lr": 0.01}}, "lora": lora, "data": {"eval_overlap": "keep"}}
    best = {"eval_steps": 10, "load_best_model_at_end": True, "metric_for_best_model": "accuracy"}
    with pytest.warns(shardwise.RunWarning, match="gets a fresh one"):
        shardwise.train(config, training | best, train_dataset=rows, eval_dataset=rows, quiet=True)
    scores = shardwise.evaluate(
        {"model": {"from": "run/final"}, "max_length": 20, "output_dir": "eval"}, eval_dataset=rows
    )
    assert scores["eval_accuracy"] == max(logged("eval_accuracy")) > 0.6

    model = load("classification", "model", num_labels=3) if lora else load("classification", "run/final")
    if lora:
        model.config.pad_token_id = tokenizer.pad_token_id
        model = peft.PeftModel.from_pretrained(model, "run/final").double()
    else:
        assert model.config.id2label == {0: "maybe", 1: "no", 2: "yes"}
    options = {"truncation": True, "max_length": 20, "return_token_type_ids": name == "bert"}
    for row, line in zip(rows, Path("eval/predictions.jsonl").read_text().splitlines(), strict=True):
        inputs = tokenizer(row["text"], row["text_pair"] or None, **options, return_tensors="pt")
        assert json.loads(line)["logits"] == pytest.approx(model(**inputs).logits[0].tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("keys", "row", "message"),
    [
        ({}, {"chosen": "a", "rejected": "b"}, "set task to dpo"),
        ({}, {"input_ids": [1, 2], "label": 1}, "task classification"),
        ({"task": "dpo"}, {"prompt": "a", "completion": "b"}, "task causal_lm"),
        ({"task": "dpo"}, {"chosen_ids": [1, 2], "rejected_ids": [1, 3]}, "task reward"),
        ({"task": "reward"}, {"text": "a", "label": 1}, "task classification"),
        ({"task": "classification"}, {"text": "a"}, "task causal_lm"),
        ({"task": "classification"}, {"text": "a", "label": [0, 1]}, "multi-label"),
        ({"task": "classification", "num_labels": 2}, {"text": "a", "label": 0.5}, "num_labels to 1"),
        ({"task": "dpo", "loss_type": "apo_zero"}, {"chosen": "a", "rejected": "b"}, "no loss .apo_zero"),
        ({"beta": 0.5}, {"text": "a"}, "beta.*task"),
        ({"share_prefixes": True, "model": {"attn_pdrop": 0.1}}, {"text": "a"}, "disable_dropout"),
    ],
)
def test_rows_and_keys_of_another_task_are_refused_with_its_name(config, keys, row, message):
    with pytest.raises(shardwise.InputError, match=message):
        shardwise.train(config, keys, train_dataset=[row] * 4, quiet=True)
