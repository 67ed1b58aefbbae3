"""Loading a model by name, for `LLM`, a command or a Ray actor."""

from __future__ import annotations

import hashlib
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from constrained_gen.errors import first_line


class Checkpoint(NamedTuple):
    name: str  # on the Hub, or a folder
    revision: str | None = None


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    import transformers

    own = Checkpoint(name, revision)
    with _loading(name, revision) as whole:
        # An adapter may have a tokenizer of its own.
        source = own if whole == own or _has_file(own, "tokenizer_config.json") else whole
        return transformers.AutoTokenizer.from_pretrained(source.name, revision=source.revision)


def load_processor(name: str, revision: str | None = None) -> Any:
    """For a model that takes images or audio, if their libraries are there; else the tokenizer."""
    import transformers

    with suppress(OSError, ImportError), _loading(name, revision) as whole:
        config = transformers.AutoConfig.from_pretrained(whole.name, revision=whole.revision)
        if type(config) in transformers.PROCESSOR_MAPPING:
            return transformers.AutoProcessor.from_pretrained(whole.name, revision=whole.revision)
    return load_tokenizer(name, revision)


def load_model(
    name: str, device: str | None = None, dtype: str | None = None, revision: str | None = None
) -> Any:
    import torch
    import transformers

    from constrained_gen.models.quantization import load_quantized, quantization_of

    target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if target.type == "cuda" and (target.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"There is no device {target} here. Pass --device cpu.")
    with _loading(name, revision) as whole:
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
        load = partial(loader.from_pretrained, whole.name, revision=whole.revision)
        quantized = quantization_of(config)
        model = load_quantized(load, config, target, dtype) if quantized else load(dtype=dtype)
        if whole != Checkpoint(name, revision):
            model = _with_adapter(model, name, revision)
    return model if quantized else model.to(target)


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


def _has_file(checkpoint: Checkpoint, file: str) -> bool:
    from transformers.utils.hub import cached_file

    try:
        return cached_file(checkpoint.name, file, revision=checkpoint.revision) is not None
    except OSError:
        return False


@contextmanager
def _loading(name: str, revision: str | None) -> Iterator[Checkpoint]:
    """Gives the checkpoint with the whole weights, and explains an error in loading."""
    if revision is not None and Path(name).is_dir():
        raise ValueError(f"{name} is a folder, and only a Hub model has a revision. Leave it out.")
    try:
        yield base_of_adapter(name, revision) or Checkpoint(name, revision)
    except (OSError, ValueError) as error:
        at = f" at the revision {revision!r}" if revision else ""
        raise OSError(
            f"Cannot load the model {name!r}{at}; give a Hub name or a folder. {first_line(error)}"
        ) from error


def _with_adapter(model: Any, name: str, revision: str | None) -> Any:
    if find_spec("peft") is None:
        raise ImportError(f"{name!r} is an adapter, which needs PEFT. Run pip install peft.")
    from peft import PeftModel

    # PEFT would read the weights onto the first GPU, whichever device the model is on.
    return PeftModel.from_pretrained(model, name, revision=revision, torch_device="cpu")


def weights_fingerprint(model: Any) -> str:
    """Of a sample of each weight. It is the same on any device, in float32 and in bfloat16, and
    under any names of the weights. Profiles store it, so changing it needs a new format."""
    import torch

    digests = set()
    for weight in model.parameters():
        if type(data := weight.data) is torch.Tensor and not data.is_meta:
            sample = data.reshape(-1)[:: data.numel() // 256 | 1].bfloat16().float().cpu()
            sample[sample.abs() < 2**-10] = 0  # float16 rounds the smallest
            digests.add(hashlib.sha256(sample.numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def quieten() -> None:
    """For a process of our own, in which the libraries' notices would bury the output."""
    import huggingface_hub
    import transformers

    transformers.logging.set_verbosity_error()
    huggingface_hub.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
