"""What a job's answers depend on. These values are stored, so changing one needs a new format."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from constrained_gen import limits
from constrained_gen.models.pretrained import base_of_adapter
from constrained_gen.schema.specs import ChoiceSpec, JsonSpec, RegexSpec
from constrained_gen.tables.source import files_of

# By name, since inputs and outputs may share the model's folder.
_MODEL_FILES = (
    "*.safetensors",
    "*.model",
    "*.tiktoken",
    "added_tokens.json",
    "adapter_config.json",
    "chat_template.*",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "pytorch_model*.bin",
    "special_tokens_map.json",
    "tekken.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.*",
)


def of_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def of_input(path: Path) -> str:
    """A folder's parts count with their names, which give their order and their keys."""
    digests = [(one.relative_to(path).as_posix(), of_file(one)) for one in files_of(path)]
    return of_value(digests) if path.is_dir() else digests[0][1]


def of_documents(files: dict[str, Path]) -> str:
    """One that cannot be opened counts by its name, since only its own row fails."""
    digests = dict.fromkeys(files)
    for name, path in files.items():
        with suppress(OSError):
            if path.is_file() and path.stat().st_size <= limits.DOCUMENT_BYTES:
                digests[name] = of_file(path)
    return of_value(digests)


def of_constraint(spec: object) -> str:
    """The layout of a schema's file does not count; the order of its keys does."""
    if isinstance(spec, JsonSpec):
        return of_value({"schema": json.loads(spec.schema)})
    if isinstance(spec, RegexSpec):
        return of_value({"regex": spec.pattern})
    assert isinstance(spec, ChoiceSpec)
    return of_value({"choice": spec.options})


def of_model(name: str, revision: str | None = None) -> str:
    """A folder's contents wherever it is, or a Hub model's commit. An adapter's base counts too."""
    base = base_of_adapter(name, revision)
    if Path(name).is_dir():
        patterns = (*_MODEL_FILES, "adapter_model.bin") if base else _MODEL_FILES
        files = {path for pattern in patterns for path in Path(name).glob(pattern)}
        own = of_value(sorted((path.name, of_file(path)) for path in files))
    else:
        from huggingface_hub import hf_hub_download

        config = "adapter_config.json" if base else "config.json"
        own = f"{name}@{Path(hf_hub_download(name, config, revision=revision)).parent.name}"
    return f"{own} on {of_model(*base)}" if base else own


def of_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
