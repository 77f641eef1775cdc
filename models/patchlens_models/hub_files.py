"""Which files a model's name stands for, and what to do if they cannot be had."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from patchlens import PatchlensError, digest_files

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
# Files that lie beside a model, and that transformers never reads: notes, training state, other formats, and stores.
_UNREAD = {
    ".md",
    ".log",
    ".png",
    ".pt",
    ".pth",
    ".onnx",
    ".gguf",
    ".h5",
    ".msgpack",
    ".pyc",
    ".duckdb",
    ".wal",
    ".lock",
}
# Files that a commit lacks. The Hub's cache notes them too, but not behind every mirror.
_absent: set[tuple[str, str, str]] = set()


@dataclass(frozen=True)
class Files:
    """A folder, or one commit of a model on the Hub: the one that identifies a run, even if its branch moves on."""

    name: str
    commit: str | None = None

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "Files":
        name = os.path.expanduser(name)
        if not os.path.isdir(name):
            return cls(name, _commit_of(name, revision))
        if revision is not None:
            raise PatchlensError(
                f"The option revision would have no effect, since {name} is a folder. It needs a model on the Hub."
            )
        return cls(name)

    def path(self, file: str) -> Path | None:
        """One of the files, fetched if need be, or None if there is no such file."""
        if self.commit is None:
            return path if (path := Path(self.name, file)).is_file() else None
        with explained(self.name):
            return _fetch(self.name, file, self.commit)

    def settings(self, file: str) -> dict[str, Any]:
        """The contents of a JSON file, which are empty if it is not there."""
        path = self.path(file)
        with explained(self.name):
            return dict(json.loads(path.read_bytes())) if path else {}

    def has_tokenizer(self) -> bool:
        if self.commit is None:
            return any(Path(self.name).glob("tokenizer*")) or any(Path(self.name).glob("vocab*"))
        return self.path("tokenizer_config.json") is not None

    def base(self) -> "Files | None":
        """The model under an adapter. A folder that has whole weights beside its adapter needs none."""
        adapter = self.settings(_ADAPTER_CONFIG)
        is_whole = self.commit is None and any(Path(self.name).glob("model*.safetensors*"))
        if not adapter or (is_whole and self.path(_CONFIG)):
            return None
        if not (name := adapter.get("base_model_name_or_path")):
            raise PatchlensError(f"{self.name} names no base model. Set base_model_name_or_path in {_ADAPTER_CONFIG}.")
        try:
            base = Files.find(name, None if os.path.isdir(name) else adapter.get("revision"))
        except PatchlensError as error:
            raise PatchlensError(f"The adapter {self.name} needs its base model. {error}") from error
        if base.path(_ADAPTER_CONFIG):
            raise PatchlensError(f"The base model of {self.name} has an adapter too. Merge that one, and save it.")
        return base

    def revision(self) -> str:
        """Changes whenever the weights or the tokenizer do."""
        own, base = self.commit or self._digest(), self.base()
        return f"{own}+{base.revision()}" if base else own

    def borrows_code(self) -> bool:
        """Whether its code lies in another repository, of which no commit is named."""
        return any("--" in str(self.settings(file).get("auto_map")) for file in (_CONFIG, "tokenizer_config.json"))

    def _digest(self) -> str:
        folder = Path(self.name)
        names = {str(path.relative_to(folder)) for path in _files_under(folder)}
        for index in folder.glob("*.index.json"):  # Shards may lie anywhere.
            names |= set(self.settings(index.name).get("weight_map", {}).values())
        listing = [(name, digest_files([folder / name])) for name in sorted(names) if self.path(name)]
        return hashlib.sha256(repr(listing).encode()).hexdigest()


def _files_under(folder: Path) -> Iterator[Path]:
    """Leaves out hidden folders, and those that are models of their own, such as a training's checkpoints."""
    for path in folder.iterdir():
        if path.name.startswith(".") or (path.suffix in _UNREAD and path.is_file()):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not any((path / config).is_file() for config in (_CONFIG, _ADAPTER_CONFIG)):
            yield from _files_under(path)


@lru_cache(maxsize=64)
def _commit_of(name: str, revision: str | None) -> str:
    from huggingface_hub import errors, hf_hub_download

    with explained(name):
        try:
            return Path(hf_hub_download(name, _CONFIG, revision=revision)).parent.name
        except errors.EntryNotFoundError:
            return Path(hf_hub_download(name, _ADAPTER_CONFIG, revision=revision)).parent.name


def _fetch(name: str, file: str, commit: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    known = try_to_load_from_cache(name, file, revision=commit)  # The cache also knows which files do not exist.
    if known is not None:
        return Path(known) if isinstance(known, str) else None
    if (name, file, commit) in _absent:
        return None
    try:
        return Path(hf_hub_download(name, file, revision=commit))
    except errors.EntryNotFoundError:
        _absent.add((name, file, commit))
        return None


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn a failure to fetch or read a model into what the user can do about it."""
    from huggingface_hub import errors

    try:
        yield
    except (
        errors.HfHubHTTPError,
        errors.HFValidationError,
        errors.EntryNotFoundError,
        errors.OfflineModeIsEnabled,
    ) as error:
        cause = "it is gated" if isinstance(error, errors.GatedRepoError) else str(error).strip().splitlines()[0]
        raise PatchlensError(
            f"There is no folder {name!r}, and the Hub did not give that model: {cause}\n"
            f"Check the name, the revision and the network. If the model is gated or private, ask for access at "
            f"https://huggingface.co/{name} and run `hf auth login`."
        ) from error
    except (PatchlensError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        hint = " If you trust its code, add -M trust_remote_code=true." if "trust_remote_code" in str(error) else ""
        cause = " ".join(line.strip() for line in str(error).strip().splitlines()[:2]) or type(error).__name__
        raise PatchlensError(f"Could not load the model {name!r}: {cause}{hint}") from error
