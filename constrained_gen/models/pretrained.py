"""Loading a model by name, for `LLM`, a command or a Ray actor."""

from __future__ import annotations

import copy
import gc
import hashlib
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from constrained_gen.errors import first_line

DTYPES = ("auto", "float32", "bfloat16", "float16", "int8")


class Checkpoint(NamedTuple):
    name: str  # on the Hub, or a folder
    revision: str | None = None


def load_tokenizer(name: str, revision: str | None = None, base: Checkpoint | None = None) -> Any:
    import transformers

    own = Checkpoint(name, revision)
    with _loading(name, revision, base) as whole:
        # An adapter may have a tokenizer of its own.
        source = own if whole == own or _has_file(own, "tokenizer_config.json") else whole
        return transformers.AutoTokenizer.from_pretrained(source.name, revision=source.revision)


def load_processor(name: str, revision: str | None = None, base: Checkpoint | None = None) -> Any:
    """For a model that takes images or audio, if their libraries are there; else the tokenizer."""
    import transformers

    with suppress(OSError, ImportError), _loading(name, revision, base) as whole:
        config = transformers.AutoConfig.from_pretrained(whole.name, revision=whole.revision)
        if type(config) in transformers.PROCESSOR_MAPPING:
            return transformers.AutoProcessor.from_pretrained(whole.name, revision=whole.revision)
    return load_tokenizer(name, revision, base)


def load_model(
    name: str,
    device: Any = None,
    dtype: Any = None,
    revision: str | None = None,
    base: Checkpoint | None = None,
) -> Any:
    """None is the same as "auto", for `device` and for `dtype`. `base` replaces an adapter's."""
    import torch
    import transformers

    from constrained_gen.models import devices, quantization
    from constrained_gen.models.cpu_layers import allow_packing

    target = None if device in (None, "auto") else devices.named_device(device)
    asked = str(dtype or "auto").removeprefix("torch.")
    if asked not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}; got {dtype!r}.")
    with _loading(name, revision, base) as whole:
        config = transformers.AutoConfig.from_pretrained(whole.name, revision=whole.revision)
    quantized = quantization.quantization_of(config)
    int8 = quantization.int8_keywords(config) if asked == "int8" else {}
    with _explaining(name, revision):
        loader = _auto_class(config)
        load = partial(loader.from_pretrained, whole.name, revision=whole.revision)
        count = None if quantized or int8 else partial(_count_parameters, loader, config)
        stored = devices.stored_dtype(config) or torch.float32
        target = target or devices.best_device(stored, count)

        def load_in(kind: Any) -> Any:
            if quantized:
                return quantization.load_quantized(load, config, target, kind or "auto")
            return load(dtype=kind or "auto", **int8).to(target)

        if asked in ("auto", "int8"):
            model = load_in(devices.best_dtype(config, target, count))
            if stored == torch.bfloat16 and _overflows(model):
                del model
                gc.collect()
                model = load_in(devices.wide_dtype(target))
        else:
            model = load_in(getattr(torch, asked))
        if whole != Checkpoint(name, revision):
            model = _with_adapter(model, name, revision)
    if int8:
        quantization.check_has_int8(model)
    allow_packing(model)
    return model


def _auto_class(config: Any) -> Any:
    import transformers

    if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def _count_parameters(loader: Any, config: Any) -> int:
    import torch

    with torch.device("meta"):
        return int(loader.from_config(copy.deepcopy(config)).num_parameters())


def _overflows(model: Any) -> bool:
    """In float16. A text's first token has the largest activations, so a short one shows it."""
    import torch

    if model.dtype != torch.float16 or model.main_input_name != "input_ids":
        return False
    width = model.get_input_embeddings().weight.shape[0]
    ids = torch.arange(width // 4, width // 2, width // 128 or 1, device=model.device)[None]
    if isinstance(start := model.generation_config.bos_token_id, int) and 0 <= start < width:
        ids[0, 0] = start
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return bool(model(input_ids=ids, **more).logits.isnan().any())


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
def _loading(name: str, revision: str | None, base: Checkpoint | None) -> Iterator[Checkpoint]:
    """Gives the checkpoint with the whole weights, and explains an error in loading."""
    if revision is not None and Path(name).is_dir():
        raise ValueError(f"{name} is a folder, and only a Hub model has a revision. Leave it out.")
    with _explaining(name, revision):
        yield base or base_of_adapter(name, revision) or Checkpoint(name, revision)


@contextmanager
def _explaining(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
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

    for name in ("torchao", "torch.utils._pytree"):  # transformers imports torchao if it is there
        logging.getLogger(name).setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    huggingface_hub.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
