"""Turns the configs and data sets of a call into the files that the library reads."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

from shardwise._errors import InputError


@runtime_checkable
class Arguments(Protocol):
    """transformers' TrainingArguments, or TRL's SFTConfig."""

    def to_json_string(self) -> str: ...


@runtime_checkable
class Table(Protocol):
    """A datasets.Dataset, or a pandas.DataFrame."""

    def to_parquet(self, path: str, /) -> object: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


Config: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Arguments
Dataset: TypeAlias = Sequence[Mapping[str, Any]] | Table


def plain(value: object) -> object:
    """What JSON writes for a value of another type than its own."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if to_list := getattr(value, "tolist", None):  # an array, a tensor or one of their numbers
        return to_list()
    raise TypeError(f"a value of type {type(value).__name__} has no form in JSON")


def as_json(value: object, where: str) -> str:
    try:
        return json.dumps(value, default=plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where}: {error}.") from None


def write_config(config: Config, path: Path) -> str:
    if isinstance(config, str | os.PathLike):
        return os.fspath(config)
    if isinstance(config, Mapping):
        path.write_text(as_json(config, path.name), "utf-8")
    elif isinstance(config, Arguments):
        path.write_text(config.to_json_string(), "utf-8")
    else:
        raise InputError(f"a config must be a file's name, a dict or TrainingArguments, not {type(config).__name__}.")
    return str(path)


def is_transformed(table: Table) -> bool:
    """After set_transform or set_format, a Dataset's rows are not those that to_parquet would write."""
    form = getattr(table, "format", None)
    return isinstance(form, dict) and (
        form["type"] is not None or form["columns"] != getattr(table, "column_names", [])
    )


def write_dataset(rows: Dataset, name: str, folder: Path) -> str:
    if isinstance(rows, Mapping):
        splits = ", ".join(map(repr, rows))
        raise InputError(f"{name} must be one set of rows, but it is a dict. Pass one of its entries: {splits}.")
    if isinstance(rows, Table) and not is_transformed(rows):
        rows.to_parquet(str(folder / f"{name}.parquet"))
        return str(folder / f"{name}.parquet")
    if isinstance(rows, str | bytes) or not hasattr(rows, "__len__"):
        raise InputError(
            f"{name} must be a list of rows or a datasets.Dataset, not {type(rows).__name__}. Name files in the"
            " config's data section, and take the part of a stream that you want with list()."
        )
    with (folder / f"{name}.jsonl").open("w", encoding="utf-8") as file:
        for index in range(len(rows)):
            row = rows[index]
            if not isinstance(row, Mapping):
                kind = type(row).__name__
                raise InputError(f'{name}[{index}] must be a dict, such as {{"text": ...}}, not {kind}.')
            print(as_json(row, f"{name}[{index}]"), file=file)
    return file.name


def write_inputs(
    folder: Path,
    configs: Iterable[Config],
    train_dataset: Dataset | None,
    eval_dataset: Dataset | Mapping[str, Dataset] | None,
) -> list[str]:
    """Returns the config files, of which the last names the data sets. The first file's name is the default name of the
    run's folder."""
    files = [
        write_config(config, folder / (f"config_{number}.json" if number > 1 else "config.json"))
        for number, config in enumerate(configs, 1)
    ]
    if not files:
        raise InputError("at least one config is needed: a file's name, or a dict.")
    data: dict[str, object] = {}
    if train_dataset is not None:
        data["train"] = write_dataset(train_dataset, "train_dataset", folder)
    if isinstance(eval_dataset, Mapping):
        sets = enumerate(eval_dataset.items(), 1)
        data["eval"] = {name: write_dataset(rows, f"eval_dataset_{number}", folder) for number, (name, rows) in sets}
    elif eval_dataset is not None:
        data["eval"] = write_dataset(eval_dataset, "eval_dataset", folder)
    return [*files, write_config({"data": data}, folder / "datasets.json")] if data else files
