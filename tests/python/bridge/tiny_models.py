"""A tiny model of any causal language model type of transformers, and what plain PyTorch makes of training it."""

import inspect
import re

import torch
import transformers
from torch.nn.functional import cross_entropy

VOCABULARY = 150
LAYERS = 4
SIZES = {
    r"(vocab_size|decoder_vocab_size|vocab_size_per_layer_input|unpadded_vocab_size|ngram_vocab_size_base)": VOCABULARY,
    r"(hidden_size|n_embd|d_model|emb_dim|embed_dim|embedding_size|word_embed_proj_dim|embedding_dim|lru_width)": 32,
    r"(attention_hidden_size|input_embedding_size|output_embedding_size|mamba_d_ssm|d_inner)": 32,
    r"(num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|num_(en|de)coder_layers|num_blocks|depth)": LAYERS,
    r"(\w*num_attention_heads|n_heads?|num_heads|(en|de)coder_attention_heads|num_(en|de)coder_attention_heads)": 4,
    r"(\w*num_key_value_heads|num_global_key_value_heads|num_kv_heads|kv_n_heads)": 2,
    r"(\w*head_dim|kv_channels|d_head|dim_head|d_kv|linear_head_size)": 8,
    r"(\w*intermediate_size\w*|\w*ffn_dim|\w*ffn_hidden_size|n_inner|dff|d_ff|dim_ff|block_ff_dim)": 48,
    r"(num_local_experts|num_experts|n_routed_experts|moe_num_experts|zero_expert_num)": 4,
    r"(num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts)": 2,
    r"(n_group|topk_group|n_groups|mamba_n_groups|first_k_dense_replace|num_dense_layers)": 1,
    r"(num_expert_group|n_shared_experts|index_kv_heads)": 1,
    r"(\w+_lora_rank|\w+_per_layer_input|laurel_rank|moe_latent_size)": 16,
    r"(linear_num_\w+_heads|index_n_heads)": 4,
    r"(mamba_n_heads|mamba_num_heads|n_mamba_heads)": 4,
    r"(state_size|ssm_state_size|mamba_d_state|chunk_size|mamba_chunk_size|sliding_window|rotary_dim|index_topk)": 8,
    r"(max_position_embeddings|n_positions|max_seq_len|max_target_positions|context_length)": 64,
    r"(num_kv_shared_layers|num_nextn_predict_layers)": 0,
}
LATENT = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, "num_key_value_heads": 4}
TWO_SHARED = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
SPECIAL = {
    "bamba": {"mamba_d_head": 16, "attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "falcon_h1": {"mamba_d_head": 8},
    "gemma3n_text": TWO_SHARED | {"intermediate_size": [48] * LAYERS},
    "gemma4_text": TWO_SHARED | {"global_head_dim": 16},
    "gemma4_unified_text": TWO_SHARED | {"global_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 8},
    "granitemoehybrid": {"mamba_d_head": 16, "layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "zamba": {"attn_layer_period": 1, "attn_layer_offset": 0, "layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
}


def small_values(config):
    """The arguments of a config's class that make it tiny, and switch its dropout off."""
    values, usual = {}, config.to_dict()
    arguments = {*inspect.signature(type(config)).parameters, *config.attribute_map.values()}
    layers = next((usual[key] for key in ("num_hidden_layers", "num_layers", "n_layer") if usual.get(key)), None)
    for key, value in usual.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if key not in arguments or key == "per_layer_config":
            continue
        if isinstance(section := vars(config).get(key), transformers.PreTrainedConfig):
            values[key] = {"model_type": section.model_type} | small_values(section)
        elif size is not None and (
            type(value) is int or (value is None and re.search("expert|^head_dim|key_value_heads|^index_", key))
        ):
            values[key] = size if value != 0 else 0
        elif re.search("drop|jitter", key) and type(value) is float:
            values[key] = 0.0
        elif key.endswith(("_token_id", "_token_index", "_index")) and isinstance(value, int | list):
            is_large = isinstance(value, list) or value >= VOCABULARY
            values[key] = VOCABULARY - 1 - len(values) % 8 if is_large else value
        elif isinstance(value, list) and len(value) == layers:
            kinds = [kind for place, kind in enumerate(value) if kind not in value[:place]]
            values[key] = (value[:1] * LAYERS + kinds[1:])[-LAYERS:] if size is None else [size] * LAYERS
    if "is_decoder" in arguments:
        values["is_decoder"] = True
    if usual.get("kv_lora_rank"):
        values |= {key: value for key, value in LATENT.items() if key in arguments}
    return values | SPECIAL.get(config.model_type, {})


def tiny_model(model_type, **changes):
    """Noise is added to its weights and to its saved buffers, so that none is left at a value that hides a mistake."""
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**small_values(kind()) | changes)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if count > 30e6:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    buffers = dict(model.named_buffers())
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            may_be_mask = name in buffers and tensor.dim() > 1  # Its zeros keep the model causal.
            tensor.add_(0.05 * torch.randn_like(tensor) * (tensor if may_be_mask else 1))
    return model


def unequal_rows(count=16):
    generator = torch.Generator().manual_seed(1)
    rows = []
    for number in range(count):
        ids = torch.randint(10, 130, (5 + 7 * number % 19,), generator=generator).tolist()
        rows.append({"input_ids": ids, "labels": [-100] * (number % 3) + ids[number % 3 :]})
    return rows


OPTIMIZER = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.0}  # A large epsilon lets the gradient's size show in a step.


def run_config(folder, output_dir, **changes):
    """Two steps of two micro-batches of two rows on each of two ranks, with everything offloaded."""
    offload = {"device": "cpu"}
    return {
        "model": {"from": str(folder), "backend": "pytorch"},
        "data": {"shuffle": False},
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": 2,
        "accumulation_wave": "all",
        "zero_optimization": {"stage": 3, "offload_optimizer": offload, "offload_param": offload},
        "offload_activations": True,
        "recompute": {"layers": {"1": 4, "2": 4}},
        "optimizer": {"params": OPTIMIZER},
        "max_steps": 2,
        "save_steps": 0,
        "logging_steps": 1,
        "output_dir": str(output_dir),
    } | changes


def train_plainly(model, rows, steps=2, weight_decay=0.0):
    """Trains the model in place, a row at a time. Returns each step's loss and gradient norm."""
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.dim() > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter.dim() <= 1]},
    ]
    optimizer = torch.optim.AdamW(groups, **OPTIMIZER)
    figures = []
    for batch in (rows[8 * step : 8 * step + 8] for step in range(steps)):
        targets = sum(label != -100 for row in batch for label in row["labels"][1:])
        total = 0.0
        for row in batch:
            result = model(input_ids=torch.tensor([row["input_ids"][:-1]]), use_cache=False)
            loss = cross_entropy(result.logits[0], torch.tensor(row["labels"][1:]), reduction="sum") / targets
            if isinstance(getattr(result, "aux_loss", None), torch.Tensor):
                loss = loss + getattr(model.config, "router_aux_loss_coef", 0) * result.aux_loss / len(batch)
            loss.backward()
            total += loss.item()
        figures.append({"loss": total, "grad_norm": torch.nn.utils.clip_grad_norm_(trained, 1.0).item()})
        optimizer.step()
        optimizer.zero_grad()
    return figures


def differences(figures, expected, weights, expected_weights, start):
    """Relative errors. That of the weights is against the size of their update."""
    errors = {
        key: max(abs(found[key] / wanted[key] - 1) for found, wanted in zip(figures, expected, strict=True))
        for key in ("loss", "grad_norm")
    }
    assert weights.keys() == expected_weights.keys()

    def distance(one, other):
        return sum((one[name].double() - other[name].double()).nan_to_num(0).square().sum() for name in one) ** 0.5

    return errors | {"weights": float(distance(weights, expected_weights) / distance(start, expected_weights))}


LIMITS = {"loss": 1e-5, "grad_norm": 2e-4, "weights": 1e-3}


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}
