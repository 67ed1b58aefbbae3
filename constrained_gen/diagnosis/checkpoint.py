"""Reads weights from the safetensors files that a model was loaded from, without the network."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor


class Checkpoint:
    """Empty if the model was built from a config, or its files are gone or of another format."""

    def __init__(self, model: Any):
        from safetensors import SafetensorError, safe_open

        self._prefix = f"{model.base_model_prefix}."
        self._files: dict[str, Any] = {}
        for path in _files(model):
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError):
                continue
            self._files.update(dict.fromkeys(file.keys(), file))  # type: ignore[no-untyped-call]

    def forget(self) -> None:
        self._files.clear()

    def first_rows(self, name: str, shape: tuple[int, ...], count: int) -> Tensor | None:
        """The start of a saved weight; None unless one of that name and shape is there."""
        key = next(
            (key for key in (name, name.removeprefix(self._prefix)) if key in self._files), ""
        )
        saved = self._files[key].get_slice(key) if key else None
        if saved is None or tuple(saved.get_shape()) != shape:
            return None
        rows: Tensor = saved[:] if len(shape) < 2 else saved[: min(count, shape[0])]
        return rows

    def biases_under(self, module: str) -> list[str]:
        return [
            key for key in self._files if key.endswith(".bias") and key.startswith(module + ".")
        ]


def _files(model: Any) -> list[Path]:
    from huggingface_hub import try_to_load_from_cache

    name = str(getattr(model, "name_or_path", "") or "")
    folder = Path(name)
    if not name:
        return []
    if not folder.is_dir():
        revision = getattr(model.config, "_commit_hash", None)
        try:
            config = try_to_load_from_cache(name, "config.json", revision=revision)
        except ValueError:  # Neither a folder nor a well-formed Hub name.
            return []
        if not isinstance(config, str):
            return []
        folder = Path(config).parent
    return sorted(folder.glob("model*.safetensors"))
