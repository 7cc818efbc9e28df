"""GRPO's policy loss: each answer's log-probabilities, weighted by how its reward compares with those of its group.

A real run would get its answers from an inference server. Here they are random, and even tokens are rewarded.

shardwise run --ranks 2 examples/pytorch/weighted_log_probabilities.py
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import Qwen3Config, Qwen3ForCausalLM

import shardwise

GROUP, PROMPT, LONGEST, VOCABULARY = 8, 4, 12, 64


def group_of_answers(seed: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCABULARY, (GROUP, LONGEST), generator=generator)
    ids[:, :PROMPT] = ids[0, :PROMPT].clone()
    ends = torch.randint(PROMPT + 1, LONGEST + 1, (GROUP, 1), generator=generator)
    in_answer = (torch.arange(LONGEST) >= PROMPT) & (torch.arange(LONGEST) < ends)
    rewards = ((ids % 2 == 0) & in_answer).sum(1) / in_answer.sum(1)
    return {"input_ids": ids, "in_answer": in_answer, "advantages": (rewards - rewards.mean()) / (rewards.std() + 1e-4)}


def policy_loss(model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """A sum and its count give the mean over all answer tokens of a step, however they are spread over the ranks."""
    logits = model(input_ids=batch["input_ids"][:, :-1], use_cache=False).logits
    log_probabilities = -cross_entropy(logits.float().transpose(1, 2), batch["input_ids"][:, 1:], reduction="none")
    in_answer = batch["in_answer"][:, 1:]
    return -(batch["advantages"][:, None] * log_probabilities * in_answer).sum(), in_answer.sum()


sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
torch.manual_seed(0)
model = Qwen3ForCausalLM(Qwen3Config(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))
config = {"train_batch_size": 4 * GROUP, "optimizer": {"params": {"lr": 1e-3}}, "zero_optimization": {"stage": 3}}
engine = shardwise.initialize(model, config, loss=policy_loss, example=group_of_answers(0))

held_out = [group_of_answers(seed) for seed in range(1000, 1032)]
for micro_batches in engine.steps(map(group_of_answers, range(160))):
    metrics = engine.step(micro_batches)
    if metrics["step"] % 10 == 0:
        result = engine.evaluate(held_out)
        if engine.rank == 0:
            print(f"step {metrics['step']}  norm {metrics['grad_norm']:.3f}  eval_loss {result['eval_loss']:.4f}")
