"""`model.backend: "pytorch"`: a causal language model of transformers, built from its config without any weights."""

import copy
import inspect
import json
import tempfile
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardwise._bridge import language
from shardwise._bridge.module import Head, Module
from shardwise._bridge.parameters import as_parameter, on_trial, slots_of
from shardwise._bridge.stand_ins import Windows
from shardwise._bridge.structure import trace, usual_blocks
from shardwise._errors import InputError

LONGEST_ROW = 1 << 24  # for a model without positions
OTHER_TASKS = ("Classification", "QuestionAnswering", "MaskedLM", "MultipleChoice")
# PEFT refuses to adapt `out_proj` in these, because their fused kernels read its weight directly.
MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


def read_config(values: dict[str, Any], folder: Path | None, trusts_code: bool, classes: int = 0) -> Any:
    kind, where = values.get("model_type", "gpt2"), f"{folder}: " if folder else ""
    has_code = "AutoModelForCausalLM" in (values.get("auto_map") or {})
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not (has_code and trusts_code):
        if has_code:
            raise InputError(
                f"{where}the model_type {kind!r} needs the Python code in the model's folder. Read that code, and then"
                " set model.trust_remote_code to true."
            )
        similar = "".join(
            f" Did you mean {name}?" for name in get_close_matches(kind, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, 1)
        )
        raise InputError(
            f"{where}transformers {transformers.__version__} has no causal language model of the model_type {kind!r}."
            f"{similar} Any other module can be trained with shardwise.initialize."
        )
    names = [name for name in values.get("architectures") or [] if not (classes and "SequenceClassification" in name)]
    if other := next((name for name in names if name.endswith(OTHER_TASKS)), None):
        raise InputError(f"{where}that is a {other}, and no causal language model. Train it with shardwise.initialize.")
    if (quantization := values.pop("quantization_config", None)) and quantization.get("quant_method") != "mxfp4":
        raise InputError(
            f"{where}its weights are quantised with {quantization.get('quant_method')}, which PyTorch's back end cannot"
            " read. Take the original model, and for QLoRA set quantization to nf4."
        )
    # Only a file gives the config class that the folder's own code declares.
    with tempfile.TemporaryDirectory(prefix="shardwise-") as scratch:
        (Path(scratch) / "config.json").write_text(json.dumps({"model_type": kind} | values), "utf-8")
        for code in folder.glob("*.py") if folder and trusts_code else ():
            (Path(scratch) / code.name).symlink_to(code.resolve())
        try:
            config = transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=trusts_code)
        except Exception as error:
            raise InputError(f"{where}transformers refuses the model's config: {error}") from None
    config.name_or_path = str(folder or "")
    if classes:
        config.id2label = {label: f"LABEL_{label}" for label in range(classes)}
    return config


def check_overrides(config: Any, keys: list[str]) -> None:
    """transformers would keep an unknown key without a word."""
    kind = type(config)
    known = {
        *inspect.signature(kind).parameters,
        *kind.attribute_map,
        "rope_scaling",
        "rope_theta",
        "tie_word_embeddings",
    }
    for key in keys:
        if key not in known and not hasattr(kind, key) and key in config.to_dict():
            similar = "".join(f" Did you mean model.{name}?" for name in get_close_matches(key, known, 1))
            raise InputError(f"model.{key} is not a key of this model.{similar}")


def build_without_weights(config: Any, dtype: torch.dtype, trusts_code: bool, classifies: bool = False) -> nn.Module:
    """Only the parameters go to the meta device, since most models have buffers that are in no file."""

    def to_meta(module: nn.Module, name: str, parameter: Tensor) -> Tensor:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        build = build_classifier if classifies else transformers.AutoModelForCausalLM.from_config
        model = build(copy.deepcopy(config), dtype=dtype, trust_remote_code=trusts_code)
    return model.train()


def build_classifier(config: Any, **options: Any) -> nn.Module:
    try:
        model = transformers.AutoModelForSequenceClassification.from_config(config, **options)
    except ValueError:
        raise InputError(f"transformers has no sequence classifier of the model_type {config.model_type!r}.") from None
    score: Any = getattr(model, "score", None)
    if type(score) is not nn.Linear or score.bias is not None:
        raise InputError(
            f"the head of {type(model).__name__} is not one linear layer `score` on a row's last token. Train it with"
            " shardwise.initialize."
        )
    model.config.get_text_config().pad_token_id = (
        0  # It refuses a batch without one. The built-in head picks the token.
    )
    return model


def without_dropout(model: nn.Module) -> nn.Module:
    """Attention keeps its probability as a plain number."""
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or (name == "p" and isinstance(module, nn.Dropout))):
                setattr(module, name, 0.0)
    return model


def depends_on_longest_row(config: Any) -> bool:
    """Some kinds of RoPE choose their frequencies by the longest row of a batch, which a short trial cannot show."""
    rope = json.dumps(getattr(config.get_text_config(), "rope_parameters", None), default=str)
    return "dynamic" in rope or "longrope" in rope


class Pretrained(Module):
    def __init__(self, request: str, folder: Path | None) -> None:
        asked = json.loads(request)
        transformers.logging.set_verbosity_error()  # Each rank would repeat its advice, once for every trial.
        self.values, self.is_fresh, self.trusts_code = asked["config"], asked["is_fresh"], asked["trusts_remote_code"]
        self.classes, self.drops = asked["classes"], asked["drops"]
        self.config = read_config(self.values, folder, self.trusts_code, self.classes)
        check_overrides(self.config, asked["overrides"])
        model = self.build(torch.float32)
        slots = slots_of(model)
        if not self.is_fresh:  # from_pretrained makes whatever it loads trainable, even a table of sinusoids.
            for name in slots.keys() - set(model._keys_to_ignore_on_save or ()):
                slots[name].requires_grad = True
        tables = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
        self.vocabulary = vocabulary = min(len(table.weight) for table in tables)
        task, windows = language.LanguageTask(vocabulary), Windows(slots.values())

        with on_trial(model), torch.no_grad():
            for name, slot in slots.items():
                slot.put(as_parameter(windows.weight(slot), name, requires_grad=False))
            self.aux_weight = None if self.classes else language.aux_loss_weight(model, vocabulary)
            model.eval()
            # transformers pools the routers' counts over a batch, so each row is its own batch where they count.
            task.has_aux_loss = self.aux_weight is not None
            task.pads = language.may_pad(model, vocabulary, windows) and not task.has_aux_loss
            task.pads &= not depends_on_longest_row(self.config)
            logits = (1.0, 0.0) if self.classes else language.scale_and_cap(model, vocabulary)

        sites = {site: name for name, slot in slots.items() for site in slot.sites.values()}
        self.embedding = sites[model.get_input_embeddings(), "weight"]
        self.output_table = sites.get((language.output_layer(model), "weight"))
        head = Head(self.output_table, *logits) if logits and self.output_table else None
        stand_in = language.StatesAsLogits(slots[head.table].shape[0], self.classes > 0) if head else None
        self.stand_in_head = task.head = stand_in
        self.replace_head(model)
        ids, places = language.trial_ids(vocabulary, 1, language.TRIAL_TOKENS), torch.arange(language.TRIAL_TOKENS)

        def run() -> list[Tensor]:
            outputs = task.run(ids, places, places, ids[0], model)
            return [*outputs.sums.values(), *([] if outputs.states is None else [outputs.states])]

        blocks = usual_blocks(model)
        structure = trace(model, slots, blocks, run, windows)
        if len(structure.stretches) <= len(blocks):  # LayerDrop may have skipped some.
            again = trace(model.eval(), slots, blocks, run, windows)
            structure = max(structure, again, key=lambda found: len(found.stretches))
        if head:
            structure.without_gradient.discard(head.table)
        super().__init__(model.train(), slots, structure, language.TRIAL_TOKENS, task, head)

    def replace_head(self, model: nn.Module) -> nn.Module:
        if self.stand_in_head:
            language.output_layer(model).forward = self.stand_in_head.__call__
        return model

    def instance(self, dtype: torch.dtype) -> nn.Module:
        return self.replace_head(self.build(dtype))

    def build(self, dtype: torch.dtype) -> nn.Module:
        model = build_without_weights(self.config, dtype, self.trusts_code, self.classes > 0)
        return model if self.drops else without_dropout(model)

    def may_adapt(self, layer: str) -> bool:
        return super().may_adapt(layer) and not (self.config.model_type in MAMBA_TYPES and layer.endswith(".out_proj"))

    def facts(self) -> dict[str, Any]:
        text = self.config.get_text_config()
        values = self.values
        if self.is_fresh:
            values = json.loads(self.config.to_json_string()) | {"architectures": [type(self.model).__name__]}
        if self.classes:
            values = values | {"architectures": [type(self.model).__name__]}
        ends = getattr(text, "eos_token_id", None)
        end = ends[0] if isinstance(ends, list) and ends else ends
        terms = [{"name": "loss", "divisor": "targets", "weight": 1}]
        if self.aux_weight is not None:
            terms.append({"name": "aux_loss", "divisor": "rows", "weight": self.aux_weight})
        context = getattr(text, "max_position_embeddings", None) or 0
        return {
            "task": "causal_lm",
            "terms": terms,
            "config": values,
            "libraries": f"PyTorch {torch.__version__} and transformers {transformers.__version__}",
            "vocabulary": self.vocabulary,
            "context": min(context, LONGEST_ROW) if context > 0 else LONGEST_ROW,
            "end_token": end if isinstance(end, int) and 0 <= end < self.vocabulary else None,
            "embedding": self.embedding,
            "output_table": self.output_table,
        }
