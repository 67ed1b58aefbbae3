"""Loading a model by name, for a command or a Ray actor."""

from __future__ import annotations

import sys
from typing import Any


def load_tokenizer(name: str) -> Any:
    import transformers

    _quieten()
    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise _unloadable(name, error) from error


def load_model(name: str, device: str | None = None) -> Any:
    import torch
    import transformers

    _quieten()
    target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if target.type == "cuda" and (target.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"There is no device {target} here. Pass --device cpu.")
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        loader: Any = transformers.AutoModelForCausalLM
        if config.is_encoder_decoder:
            loader = transformers.AutoModelForSeq2SeqLM
        elif type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            loader = transformers.AutoModelForImageTextToText
        # Half precision is slower than float32 on most CPUs.
        model = loader.from_pretrained(name, dtype="float32" if target.type == "cpu" else "auto")
    except (OSError, ValueError) as error:
        raise _unloadable(name, error) from error
    return model.to(target)


def _quieten() -> None:
    import huggingface_hub
    import transformers

    transformers.logging.set_verbosity_error()
    huggingface_hub.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def _unloadable(name: str, error: Exception) -> OSError:
    cause = str(error).strip().partition("\n")[0]
    return OSError(f"Cannot load the model {name!r}; give a Hub name or a folder. {cause}")
