"""A vision transformer learns to tell the colour of a square that lies somewhere in a noisy image.

shardwise run --ranks 2 examples/pytorch/vision_transformer.py runs/vit
"""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import ViTConfig, ViTForImageClassification

import shardwise


def images(count: int, seed: int) -> list[dict[str, torch.Tensor]]:
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randn(count, 3, 16, 16, generator=generator)
    labels = torch.randint(3, (count,), generator=generator)
    for image, label in zip(pixels, labels.tolist(), strict=True):
        top, left = torch.randint(8, (2,), generator=generator).tolist()
        image[label, top : top + 8, left : left + 8] += 2
    return [{"pixel_values": image, "labels": label} for image, label in zip(pixels, labels, strict=True)]


folder = Path(sys.argv[1])
loader = DataLoader(images(512, seed=0), batch_size=16, shuffle=True)
held_out = DataLoader(images(100, seed=1), batch_size=16)

sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
with torch.device("meta"):  # No rank ever holds the whole model. Its own initialisation fills it a tensor at a time.
    model = ViTForImageClassification(ViTConfig(image_size=16, patch_size=8, num_labels=3, **sizes))

config = {"train_batch_size": 64, "optimizer": {"params": {"lr": 2e-3}}, "zero_optimization": {"stage": 3}}
engine = shardwise.initialize(model, config, loss=lambda model, batch: model(**batch).loss, example=next(iter(loader)))
if any(folder.glob("checkpoint-*")):
    engine.load(folder)

for epoch in range(engine.epoch, 6):
    for micro_batches in engine.steps(loader):
        metrics = engine.step(micro_batches)
    result = engine.evaluate(held_out)
    engine.save(folder)
    if engine.rank == 0:
        print(f"epoch {epoch + 1}  loss {metrics['loss']:.4f}  eval_loss {result['eval_loss']:.4f}")
if not (folder / "final").exists():
    engine.export(folder / "final")
