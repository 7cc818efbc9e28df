"""One epoch of TRL's DPOTrainer on pairs of ids. It prints "ready" before its reference pass, and a line for each step.

It has its best case: no second model, no activation checkpointing, no padding, and a fused AdamW.
"""

import argparse
import tempfile
import time
from typing import Any

import datasets
import transformers
import trl


class Timed(trl.DPOTrainer):  # type: ignore[misc]
    def _prepare_dataset(self, dataset: object, *_: object) -> object:
        print("ready", flush=True)
        return dataset


class Steps(transformers.TrainerCallback):  # type: ignore[misc]
    def on_step_end(self, _args: object, state: Any, *_: object, **__: object) -> None:  # noqa: ANN401
        print(f"step {state.global_step}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("pairs")
    parser.add_argument("precision", choices=["fp32", "bf16"])
    parser.add_argument("batch", type=int)
    parser.add_argument("micro_batch", type=int)
    arguments = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")
    with tempfile.TemporaryDirectory() as folder:
        config = trl.DPOConfig(
            folder,
            per_device_train_batch_size=arguments.micro_batch,
            gradient_accumulation_steps=arguments.batch // arguments.micro_batch,
            num_train_epochs=1,
            precompute_ref_log_probs=True,
            gradient_checkpointing=False,
            bf16=arguments.precision == "bf16",
            optim="adamw_torch_fused",
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        pairs = datasets.Dataset.from_json(arguments.pairs, cache_dir=folder)
        Timed(model, args=config, train_dataset=pairs, callbacks=[Steps()]).train()
        time.sleep(10)  # for its memory to be read


if __name__ == "__main__":
    main()
