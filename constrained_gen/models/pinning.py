"""Naming a checkpoint so that another process, or a later run, loads the very same one."""

from __future__ import annotations

import hashlib
from pathlib import Path

from transformers.utils.hub import cached_file, extract_commit_hash

from constrained_gen.models.pretrained import Checkpoint
from constrained_gen.pickles.llm import Pinned

# Pickles store the digest, so changing any of these needs a new version of their format.
_SAMPLES, _SAMPLE_BYTES = 1024, 4096
_LOADED_FILES = (  # a folder may also hold results, logs and an optimizer's state
    "*.safetensors",
    "pytorch_model*.bin",
    "adapter_model.bin",
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "*processor_config.json",
    "chat_template.*",
    "tokenizer*",
    "*.model",
    "*tokens*.json",
    "vocab.*",
    "merges.txt",
)


def pin(checkpoint: Checkpoint, is_adapter: bool = False) -> Pinned:
    name, revision = checkpoint
    if (folder := Path(name)).is_dir():
        return Pinned(str(folder.resolve()), None, _digest(folder))
    config = "adapter_config.json" if is_adapter else "config.json"
    commit = extract_commit_hash(cached_file(name, config, revision=revision), None)
    return Pinned(name, commit or revision, None)


def checked(pinned: Pinned) -> Checkpoint:
    """Raises `OSError` if its folder is no longer as it was."""
    folder = Path(pinned.name)
    if pinned.files and not (folder.is_dir() and _digest(folder) == pinned.files):
        raise OSError(
            f"This LLM was pickled with the model in {folder}, which "
            f"{'has changed since' if folder.is_dir() else 'is not there'}. "
            "Put that model back, or make a new cg.LLM from a name or a folder."
        )
    return Checkpoint(pinned.name, pinned.revision)


def _digest(folder: Path) -> str:
    """Of contents, as a copy has other times. Large files are sampled, to keep loading quick."""
    digest = hashlib.sha256()
    found = {path for pattern in _LOADED_FILES for path in folder.glob(pattern)}
    for path in sorted(filter(Path.is_file, found), key=str):
        size = path.stat().st_size
        digest.update(f"{path.name}:{size}:".encode())
        with path.open("rb") as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
