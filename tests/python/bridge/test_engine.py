"""shardwise.initialize, against plain PyTorch."""

import copy
import itertools
import json
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from tiny_models import LIMITS, OPTIMIZER, differences, state_of, tiny_model
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import shardwise
from shardwise._engine import gather

OFFLOAD = {"device": "cpu"}
CONFIG = {
    "gradient_accumulation_steps": 2,
    "accumulation_wave": "all",
    "zero_optimization": {"stage": 3, "offload_optimizer": OFFLOAD, "offload_param": OFFLOAD},
    "offload_activations": True,
    "optimizer": {"params": OPTIMIZER},
}


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Dropout(dropout), nn.Linear(16, 8))

    def forward(self, x, bias=0):
        return x + self.layers(x) + bias


class Net(nn.Module):
    """`body` replaces the way from the first layer through the blocks."""

    def __init__(self, body=None, dropout=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 1)
        self.shift, self.temperature = nn.Parameter(torch.randn(3, 8)), nn.Parameter(torch.tensor(1.5))
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(3))
        self.body = body or Net.in_order

    def in_order(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.last(self.body(self, self.first(x)))[..., 0] * self.temperature


def batches(count=8):
    generator = torch.Generator().manual_seed(0)
    pairs = (torch.randn(2, 6 - number % 3, 4, generator=generator) for number in range(count))
    return [{"x": x, "y": x.sum(-1)} for x in pairs]


def mean_loss(model, batch):
    return (model(batch["x"]) - batch["y"]).square().mean()


def summed_loss(model, batch):
    return (model(batch["x"]) - batch["y"]).square().sum(), batch["y"].numel()


def pooled_loss(model, loss, some):
    results = [loss(model, batch) for batch in some]
    pairs = [result if isinstance(result, tuple) else (result, 1) for result in results]
    return sum(value for value, _ in pairs) / sum(count for _, count in pairs)


def train_plainly(model, loss, data):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, figures = torch.optim.AdamW(trained, **OPTIMIZER), []
    for first in range(0, len(data), 4):
        value = pooled_loss(model, loss, data[first : first + 4])
        value.backward()
        figures.append({"loss": value.item(), "grad_norm": nn.utils.clip_grad_norm_(trained, 1.0).item()})
        optimizer.step()
        optimizer.zero_grad()
    return figures


def start(model, loss=mean_loss, data=None, blocks=None, **changes):
    return shardwise.initialize(
        model, CONFIG, changes, loss=loss, example=(data or batches())[0], blocks=blocks, quiet=True
    )


def train(engine, data):
    return [engine.step(micro_batches) for micro_batches in engine.steps(data)]


def exported(engine, model, folder="exported"):
    safetensors.torch.load_model(model, engine.export(folder) / "model.safetensors")
    return model


def check_agrees(model, loss=mean_loss, data=None, read=exported, **options):
    data = data or batches()
    plain, spare, before = copy.deepcopy(model), copy.deepcopy(model), state_of(model)
    engine = start(model, loss, data, **options)
    figures, expected = train(engine, data), train_plainly(plain, loss, data)
    errors = differences(figures, expected, state_of(read(engine, spare)), state_of(plain), before)
    assert all(errors[key] <= limit for key, limit in LIMITS.items()), errors
    assert engine.evaluate(data)["eval_loss"] == pytest.approx(pooled_loss(plain.eval(), loss, data).item(), rel=1e-4)
    return figures


@pytest.mark.parametrize("loss", [mean_loss, summed_loss])
@pytest.mark.parametrize("count", [8, 9, 11])  # In the last step of 9, one rank has no batch.
def test_a_mean_and_a_sum_with_its_count_agree_with_pytorch(loss, count):
    figures = check_agrees(Net(), loss, batches(count))
    assert list(figures[0]) == ["step", "loss", "grad_norm", "lr", "tokens_per_s", "tokens", "elapsed_s", "epoch"]
    assert (figures[-1]["step"], figures[-1]["tokens"], figures[-1]["epoch"]) == (len(figures), 2 * count, 1)


def keeps_a_view(self, x):
    shift = self.shift[0]
    return self.in_order(x + shift) * shift


def passes_a_parameter(self, x):
    for block in self.blocks:
        x = block(x, bias=self.temperature)
    return x


def repeats_blocks(self, x):
    return self.in_order(self.in_order(x))


def skips_a_block(self, x):
    for block in self.blocks[:: 1 if x.shape[1] == 6 else 2]:
        x = block(x)
    return x


def leaves_a_tensor_on_the_module(self, x):
    self.signs = x.detach().sign()
    return self.in_order(x) * self.signs


def branches_on_a_value(self, x):
    return self.in_order(x if x.sum() > 0 else -x)


BODIES = [
    keeps_a_view,
    passes_a_parameter,
    repeats_blocks,
    skips_a_block,
    leaves_a_tensor_on_the_module,
    branches_on_a_value,
]


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("body", BODIES)
def test_unusual_modules_agree_with_pytorch(body, level):
    check_agrees(Net(body), recompute={"level": level})


@pytest.mark.parametrize("blocks", [nn.Linear, ["blocks.1"], []])
def test_any_modules_can_be_the_blocks(blocks):
    check_agrees(Net(), blocks=blocks)


def from_transformers(engine, spare):
    return type(spare).from_pretrained(engine.export("exported"))


def id_batches(**more):
    ids = torch.randint(10, 130, (8, 2, 9), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": rows, "labels": rows} | more for rows in ids]


def own_loss(model, batch):
    return model(**batch, use_cache=False).loss


def test_an_encoder_and_a_decoder_agree_with_pytorch():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": 150}
    config = transformers.T5Config(dropout_rate=0, decoder_start_token_id=0, **sizes)
    check_agrees(transformers.T5ForConditionalGeneration(config), own_loss, id_batches(), from_transformers)


def test_a_model_with_images_agrees_with_pytorch():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 2, "vision_use_head": False}
    model = tiny_model("gemma3", vision_config=vision, mm_tokens_per_image=4, image_token_index=140)
    data = id_batches(pixel_values=torch.randn(2, 3, 8, 8))
    for batch in data:
        batch["input_ids"][:, 1:5] = 140
        batch["token_type_ids"] = (batch["input_ids"] == 140).long()
    check_agrees(model, own_loss, data, from_transformers, recompute={"level": 4})


def test_a_peft_model_is_exported_as_an_adapter():
    def with_adapter(engine, spare):
        return peft.PeftModel.from_pretrained(tiny_model("gemma2"), engine.export("adapter"))

    model = peft.get_peft_model(tiny_model("gemma2"), peft.LoraConfig(target_modules="all-linear"))
    check_agrees(model, own_loss, id_batches(), with_adapter)


def test_a_model_without_weights_is_filled_from_a_folder(ranks):
    whole = tiny_model("mixtral")
    ranks.once(lambda: whole.save_pretrained("source"))
    with torch.device("meta"):
        model = type(whole)(whole.config)
    data = id_batches()
    engine = shardwise.initialize(
        model, CONFIG, {"model": {"from": "source"}}, loss=own_loss, example=data[0], quiet=True
    )
    assert engine.evaluate(data)["eval_loss"] == pytest.approx(pooled_loss(whole, own_loss, data).item(), rel=1e-5)


def test_a_parameter_that_nothing_initialises_is_named():
    with torch.device("meta"):
        model = Net()
    with pytest.raises(shardwise.InputError, match="temperature has no values"):
        start(model)


def test_ranks_that_have_drawn_other_weights_take_those_of_the_first(ranks):
    engine = start(Net(seed=ranks.rank), zero_optimization={"stage": 0, "offload_param": None})
    assert engine.evaluate(batches())["eval_loss"] == pytest.approx(pooled_loss(Net(), mean_loss, batches()).item())


def test_a_loaded_checkpoint_goes_on_within_its_epoch_with_the_same_bits(ranks):
    def fresh(**changes):
        model = Net(dropout=0.2)
        model.blocks[1].layers[0] = nn.BatchNorm1d(8)
        torch.manual_seed(ranks.rank)  # The loader's order must not follow it.
        return start(model, data=[next(iter(loader))], reproducible=True, **changes)

    rows = [{"x": x, "y": x.sum()} for x in torch.randn(64, 4, generator=torch.Generator().manual_seed(0))]
    loader = DataLoader(rows, batch_size=4, shuffle=True)
    first = fresh(max_steps=6)
    while first.global_step < 6:
        train(first, loader)
    assert first.save("run") == Path("run/checkpoint-6")
    second, whole = fresh(recompute={"level": 4}), fresh()
    second.load("run")
    assert (second.epoch, len(train(second, loader))) == (1, 2)
    train(whole, loader), train(whole, loader)
    resumed, expected = (
        safetensors.torch.load_file(one.export(name) / "model.safetensors")
        for one, name in ((second, "a"), (whole, "b"))
    )
    assert expected["blocks.1.layers.0.num_batches_tracked"] == 16
    assert all(resumed[name].equal(expected[name]) for name in expected)
    with pytest.raises(shardwise.InputError, match=r"optimizer\.params\.lr"):
        fresh(optimizer={"params": {"lr": 1.0}}).load("run")
    with pytest.raises(shardwise.InputError, match="holds checkpoint-6"):
        fresh().save("run")
    with pytest.raises(shardwise.InputError, match="exists already"):
        whole.export("a")


@pytest.mark.parametrize("is_sharded", [False, True])
def test_each_row_of_a_shuffled_loader_reaches_one_rank_in_each_epoch(ranks, is_sharded):
    engine, rows = start(Net()), list(range(22))
    torch.manual_seed(ranks.rank)
    options = {"sampler": DistributedSampler(rows, ranks.count, ranks.rank)} if is_sharded else {"shuffle": True}
    loader = DataLoader(rows, batch_size=2, **options)
    epochs = [
        [*itertools.chain(*gather([row for step in engine.steps(loader) for batch in step for row in batch.tolist()]))]
        for _ in "12"
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == rows
    assert epochs[0] != epochs[1]


def test_bf16_comes_near_fp32():
    expected = train_plainly(Net(), mean_loss, batches())
    for found, wanted in zip(train(start(Net(), bf16={"enabled": True}), batches()), expected, strict=True):
        assert (found["loss"], found["grad_norm"]) == pytest.approx((wanted["loss"], wanted["grad_norm"]), rel=3e-2)


def is_example(x):
    return x.shape[1] == 6


def turns_round(self, x):
    for block in self.blocks if is_example(x) else reversed(self.blocks):
        x = block(x)
    return x


def writes_a_weight(self, x):
    if not is_example(x):
        self.first.weight.data.mul_(0.5)
    return self.in_order(x)


def keeps_a_new_view(self, x):
    kept = 1 if is_example(x) else self.first.weight[:, 0]
    return self.in_order(x) * kept


def keeps_a_weight(self, x):
    kept = 1 if is_example(x) else self.first.bias
    return self.in_order(x) * kept


def reads_another_weight(self, x):
    return self.in_order(x if is_example(x) else x + self.shift[0])


SHARED = []


def shares_a_list(self, x):
    SHARED[:] = [x]
    return self.in_order(x) + SHARED[0].mean()


def differentiates(self, x):
    y = self.in_order(x)
    return y if is_example(x) else y + torch.autograd.grad(y.sum(), x, retain_graph=True)[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (turns_round, r"runs blocks\.1 after blocks\.2"),
        (writes_a_weight, r"writes to its own parameter first\.weight"),
        (keeps_a_new_view, r"keeps first\.weight"),
        (keeps_a_weight, r"keeps first\.bias"),
        (reads_another_weight, "shift is used while its weights are not gathered"),
        (shares_a_list, "accumulation_wave"),
        (differentiates, "backward pass within its forward pass"),
    ],
)
def test_what_a_later_batch_does_wrongly_is_refused_at_its_step(body, message):
    engine = start(Net(body))
    with pytest.raises(shardwise.InputError, match=message):
        train(engine, batches())
    with pytest.raises(shardwise.Error, match="an earlier step has failed"):
        engine.save("run")


def test_an_exception_on_one_rank_reaches_all_with_its_traceback(ranks):
    def loss(model, batch):
        return mean_loss(model, batch) * (1 // (ranks.rank - 1) if len(batch["x"][0]) == 5 else 1)

    with pytest.raises(shardwise.Error, match=r"(?s)Traceback.*in loss.*ZeroDivisionError"):
        train(start(Net(), loss), batches())


def test_the_module_cannot_be_run_with_stale_weights():
    model = Net()
    start(model)
    with pytest.raises(shardwise.InputError, match=r"engine\.evaluate"):
        mean_loss(model, batches()[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_micro_batch_size_per_gpu": 3}, "the example has 2 rows"),
        ({"micro_batch_tokens": 64}, "cannot pack"),
        ({"lora": {"r": 4}}, "get_peft_model"),
        ({"lr_scheduler_type": "cosine"}, "max_steps"),
        ({"blocks": ["bloks"]}, "no such module"),
        ({"loss": lambda model, batch: model(batch["x"])}, r"shape \[2, 6\]"),
        ({"loss": lambda model, batch: mean_loss(model, batch).detach()}, "no gradient"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    with pytest.raises(shardwise.InputError, match=message):
        start(Net(), **changes)


def test_a_deepspeed_config_with_auto_values_works_and_its_idle_keys_are_named(ranks, capsys):
    config = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", "save_steps": 5}
    ranks.once(lambda: Path("ds_config.json").write_text(json.dumps(config)))
    engine = shardwise.initialize(Net(), "ds_config.json", loss=mean_loss, example=batches()[0])
    assert len(train(engine, batches())) == 4
    assert ranks.rank > 0 or "no effect  save_steps" in capsys.readouterr().out
