"""Loading a model by name, for `LLM`, a command or a Ray actor."""

from __future__ import annotations

import json
import sys
from contextlib import nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def load_tokenizer(name: str) -> Any:
    import transformers

    try:
        base = _base_of_adapter(name)
        with (
            suppress(OSError, ValueError) if base else nullcontext()
        ):  # it may have none of its own
            return transformers.AutoTokenizer.from_pretrained(name)
        return transformers.AutoTokenizer.from_pretrained(base)
    except (OSError, ValueError) as error:
        raise _unloadable(name, error) from error


def load_processor(name: str) -> Any:
    """For a model that takes images or audio, if their libraries are there; else the tokenizer."""
    import transformers

    with suppress(OSError, ValueError, ImportError):
        config = transformers.AutoConfig.from_pretrained(name)
        if type(config) in transformers.PROCESSOR_MAPPING:
            return transformers.AutoProcessor.from_pretrained(name)
    return load_tokenizer(name)


def load_model(name: str, device: str | None = None) -> Any:
    import torch
    import transformers

    target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if target.type == "cuda" and (target.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"There is no device {target} here. Pass --device cpu.")
    try:
        base = _base_of_adapter(name)
        config = transformers.AutoConfig.from_pretrained(base or name)
        loader: Any = transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
            loader = transformers.AutoModelForSpeechSeq2Seq
        elif config.is_encoder_decoder:
            loader = transformers.AutoModelForSeq2SeqLM
        elif type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            loader = transformers.AutoModelForImageTextToText
        # Half precision is slower than float32 on most CPUs.
        dtype = "float32" if target.type == "cpu" else "auto"
        model = loader.from_pretrained(base or name, dtype=dtype)
        if base:
            model = _with_adapter(model, name)
    except (OSError, ValueError) as error:
        raise _unloadable(name, error) from error
    return model.to(target)


def _base_of_adapter(name: str) -> str | None:
    """The model that a LoRA adapter was trained on; None if `name` is a whole model."""
    from transformers.utils.peft_utils import find_adapter_config_file

    if (Path(name) / "config.json").is_file() or (path := find_adapter_config_file(name)) is None:
        return None
    return str(json.loads(Path(path).read_text(encoding="utf-8"))["base_model_name_or_path"])


def _with_adapter(model: Any, name: str) -> Any:
    if find_spec("peft") is None:
        raise ImportError(f"{name!r} is an adapter, which needs PEFT. Run pip install peft.")
    from peft import PeftModel

    return PeftModel.from_pretrained(model, name)


def quieten() -> None:
    """For a process of our own, in which the libraries' notices would bury the output."""
    import huggingface_hub
    import transformers

    transformers.logging.set_verbosity_error()
    huggingface_hub.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def _unloadable(name: str, error: Exception) -> OSError:
    cause = str(error).strip().partition("\n")[0]
    return OSError(f"Cannot load the model {name!r}; give a Hub name or a folder. {cause}")
