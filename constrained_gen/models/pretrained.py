"""Loading a model by name, for `LLM`, a command or a Ray actor."""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from constrained_gen.errors import first_line


class Checkpoint(NamedTuple):
    name: str  # on the Hub, or a folder
    revision: str | None = None


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    import transformers

    load = transformers.AutoTokenizer.from_pretrained
    _check_revision(name, revision)
    try:
        base = base_of_adapter(name, revision)
        if base and not _has_file(name, revision, "tokenizer_config.json"):
            return load(base.name, revision=base.revision)
        return load(name, revision=revision)
    except (OSError, ValueError) as error:
        raise _unloadable(name, revision, error) from error


def load_processor(name: str, revision: str | None = None) -> Any:
    """For a model that takes images or audio, if their libraries are there; else the tokenizer."""
    import transformers

    _check_revision(name, revision)
    with suppress(OSError, ValueError, ImportError):
        whole = base_of_adapter(name, revision) or Checkpoint(name, revision)
        config = transformers.AutoConfig.from_pretrained(whole.name, revision=whole.revision)
        if type(config) in transformers.PROCESSOR_MAPPING:
            return transformers.AutoProcessor.from_pretrained(whole.name, revision=whole.revision)
    return load_tokenizer(name, revision)


def load_model(
    name: str, device: str | None = None, dtype: str | None = None, revision: str | None = None
) -> Any:
    import torch
    import transformers

    target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if target.type == "cuda" and (target.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"There is no device {target} here. Pass --device cpu.")
    _check_revision(name, revision)
    try:
        base = base_of_adapter(name, revision)
        whole = base or Checkpoint(name, revision)
        config = transformers.AutoConfig.from_pretrained(whole.name, revision=whole.revision)
        loader: Any = transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
            loader = transformers.AutoModelForSpeechSeq2Seq
        elif config.is_encoder_decoder:
            loader = transformers.AutoModelForSeq2SeqLM
        elif type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            loader = transformers.AutoModelForImageTextToText
        # Half precision is slower than float32 on most CPUs.
        dtype = dtype or ("float32" if target.type == "cpu" else "auto")
        model = loader.from_pretrained(whole.name, revision=whole.revision, dtype=dtype)
        if base:
            model = _with_adapter(model, name, revision)
    except (OSError, ValueError) as error:
        raise _unloadable(name, revision, error) from error
    return model.to(target)


def base_of_adapter(name: str, revision: str | None = None) -> Checkpoint | None:
    """The model that a LoRA adapter was trained on; None if `name` is a whole model."""
    from transformers.utils.peft_utils import find_adapter_config_file

    if (Path(name) / "config.json").is_file():
        return None
    if (path := find_adapter_config_file(name, revision=revision)) is None:
        return None
    config = json.loads(Path(path).read_text(encoding="utf-8"))
    if not (base := config.get("base_model_name_or_path")):
        raise ValueError("Its adapter_config.json has no base_model_name_or_path. Fill that in.")
    return Checkpoint(base, config.get("revision"))


def _has_file(name: str, revision: str | None, file: str) -> bool:
    from transformers.utils.hub import cached_file

    try:
        return cached_file(name, file, revision=revision) is not None
    except OSError:
        return False


def _check_revision(name: str, revision: str | None) -> None:
    if revision is not None and Path(name).is_dir():
        raise ValueError(f"{name} is a folder, and only a Hub model has a revision. Leave it out.")


def _with_adapter(model: Any, name: str, revision: str | None) -> Any:
    if find_spec("peft") is None:
        raise ImportError(f"{name!r} is an adapter, which needs PEFT. Run pip install peft.")
    from peft import PeftModel

    return PeftModel.from_pretrained(model, name, revision=revision)


def quieten() -> None:
    """For a process of our own, in which the libraries' notices would bury the output."""
    import huggingface_hub
    import transformers

    transformers.logging.set_verbosity_error()
    huggingface_hub.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def _unloadable(name: str, revision: str | None, error: Exception) -> OSError:
    cause = first_line(error)
    at = f" at the revision {revision!r}" if revision else ""
    return OSError(f"Cannot load the model {name!r}{at}; give a Hub name or a folder. {cause}")
