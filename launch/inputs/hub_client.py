"""Lists and downloads data sets, and uploads models, with the hub's own client. It answers each JSON line with one."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from tqdm import tqdm

Message = dict[str, Any]
# What an earlier upload may have left, and transformers would load in place of the new files.
WEIGHT_FILES = (
    "model*.safetensors",
    "model.safetensors.index.json",
    "adapter_config.json",
    "adapter_model.safetensors",
)


def cached_listing(name: str, revision: str) -> Message:
    """For a set that `hf download` has fetched."""
    folder = Path(hub.snapshot_download(name, repo_type="dataset", revision=revision, local_files_only=True))
    sizes = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
    return {"commit": folder.name, "sizes": sizes}


def listing(name: str, revision: str, latest: bool, offline: bool) -> Message:
    """Each listing is noted, so that other ranks and a resumed run need no hub."""
    notes = hub.cached_assets_path("shardwise", namespace=name.replace("/", "--"))
    note = notes / f"{revision}.json"
    if not offline and (latest or not note.exists()):
        try:
            info = hub.HfApi().dataset_info(name, revision=revision, files_metadata=True, timeout=30)
            found = {"commit": info.sha, "sizes": {file.rfilename: file.size or 0 for file in info.siblings or []}}
            for label in (revision, info.sha):
                partial = notes / f"{label}.partial"
                partial.write_text(json.dumps(found))
                partial.replace(notes / f"{label}.json")
        except Exception as error:
            if not note.exists():
                try:
                    return cached_listing(name, revision)
                except errors.LocalEntryNotFoundError:
                    raise error from None
    return dict(json.loads(note.read_text())) if note.exists() else cached_listing(name, revision)


def download(name: str, commit: str, sizes: dict[str, int], offline: bool) -> Message:
    def fetch(file: str, **options: Any) -> str:
        return str(hub.hf_hub_download(name, file, repo_type="dataset", revision=commit, **options))

    missing = [
        file for file in sizes if not isinstance(hub.try_to_load_from_cache(name, file, None, commit, "dataset"), str)
    ]
    if missing and not offline:
        total = sum(sizes[file] for file in missing)
        with tqdm(desc=name, total=total, unit="B", unit_scale=True, disable=missing == ["README.md"]) as bar:

            class PartOfBar(tqdm):  # type: ignore[type-arg]
                def __init__(self, *_: Any, **__: Any) -> None:
                    super().__init__(disable=True)

                def update(self, n: Any = 1) -> None:
                    bar.update(min(n or 0, total - bar.n))

            with ThreadPoolExecutor(8) as pool:
                list(pool.map(lambda file: fetch(file, tqdm_class=PartOfBar), missing))
            bar.update(total - bar.n)
    return {"paths": [fetch(file, local_files_only=True) for file in sizes]}


def create(name: str, private: bool, branch: str, token: str) -> Message:
    api = hub.HfApi(token=token or None)
    name = api.create_repo(name, private=private, exist_ok=True).repo_id
    if branch != "main":
        api.create_branch(name, branch=branch, exist_ok=True)
    return {"name": name}


def upload(name: str, branch: str, token: str, folder: str, card: str) -> Message:
    api = hub.HfApi(token=token or None)
    files: dict[str, Any] = {str(file.relative_to(folder)): file for file in Path(folder).rglob("*") if file.is_file()}
    files["README.md"] = card.encode()
    earlier = set(api.list_repo_files(name, revision=branch)) - set(files)
    stale = [file for file in sorted(earlier) if "/" not in file and any(map(Path(file).match, WEIGHT_FILES))]
    operations = [hub.CommitOperationAdd(*item) for item in files.items()] + list(map(hub.CommitOperationDelete, stale))
    api.create_commit(name, operations, commit_message="Upload from shardwise", revision=branch)
    return {"url": f"{api.endpoint}/{name}"}


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    calls: dict[str, Any] = {"list": listing, "download": download, "create": create, "upload": upload}
    for line in sys.stdin:
        request = json.loads(line)
        try:
            answer = calls[request.pop("call")](**request)
        except Exception as error:
            answer = {"error": " ".join(str(error).split())[:600] or type(error).__name__}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
