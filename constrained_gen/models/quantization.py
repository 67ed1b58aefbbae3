"""Loading quantized weights so that they take the fast path: a checkpoint's own, or int8."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from constrained_gen.kernels.cpu_linear import is_int8

# By `quant_method`, the packages that transformers needs besides accelerate.
_PACKAGES = {
    "awq": ["gptqmodel"],
    "bitsandbytes": ["bitsandbytes"],
    "compressed-tensors": ["compressed-tensors"],
    "gptq": ["optimum", "gptqmodel"],
}


def quantization_of(config: Any) -> dict[str, Any] | None:
    """The config's own dictionary, as read from its file."""
    configs = config, config.get_text_config()
    return next(filter(None, (getattr(one, "quantization_config", None) for one in configs)), None)


def load_quantized(load: Callable[..., Any], config: Any, device: torch.device, dtype: Any) -> Any:
    """`load` is a `from_pretrained` with its checkpoint. Raises if a package is missing."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    settings = quantization_of(config) or {}
    method = settings.get("quant_method", "")
    packages = ["accelerate", *_PACKAGES.get(method, ())]
    has_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    if method == "fp8" and has_fp8:
        packages.append("kernels")  # transformers would only miss it in the first pass
    elif method == "fp8":
        settings["dequantize"] = True  # transformers asks whether any GPU is there
    elif method == "compressed-tensors":
        # By default, a hook would dequantize all weights during the first pass.
        computed = getattr(config, "dtype", None) if dtype == "auto" else dtype
        is_bfloat16 = computed in ("bfloat16", torch.bfloat16)  # as torch's FP8 product needs
        stays = has_fp8 and is_bfloat16 and _is_rowwise_fp8(settings)
        settings["use_optimized_inference" if stays else "dequantize"] = True
    if missing := [one for one in packages if find_spec(one.replace("-", "_")) is None]:
        raise ImportError(
            f"{config.name_or_path!r} is quantized with {method}, which needs "
            f"{' and '.join(missing)}. Run pip install {' '.join(missing)}."
        )
    # Libraries choose kernels and make buffers for the device at loading, so it cannot move later.
    with torch.cuda.device(device if device.type == "cuda" else -1):
        model = load(config=config, dtype=dtype, device_map={"": device})
    if method == "compressed-tensors":
        _remove_wrappers(model)
    return model


def int8_keywords(config: Any) -> dict[str, Any]:
    """For `from_pretrained`, which then rounds each linear layer but the head as it reads it."""
    if settings := quantization_of(config):
        raise ValueError(
            f"{config.name_or_path!r} is quantized with {settings.get('quant_method')} already, "
            "so it cannot be loaded in int8. Leave dtype out."
        )
    if find_spec("torchao") is None:
        raise ImportError("int8 weights need torchao. In a clone, run: pip install '.[int8]'")
    from torchao.quantization import Int8WeightOnlyConfig

    return {"quantization_config": transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))}


def check_has_int8(model: Any) -> None:
    if not any(map(is_int8, model.parameters())):
        raise ValueError(
            f"{model.config.name_or_path!r} has no nn.Linear layers for torchao to round, so it "
            "cannot be loaded in int8. Leave dtype out."
        )


def _is_rowwise_fp8(settings: dict[str, Any]) -> bool:
    """Whether torch's FP8 product fits all layers. It rounds inputs too, and has no blocks."""
    groups = (settings.get("config_groups") or {}).values()
    parts = [group.get(part) or {} for group in groups for part in ("weights", "input_activations")]
    is_of_layers = bool(parts) and not settings.get("kv_cache_scheme")
    return is_of_layers and all(
        (one.get("type"), one.get("num_bits")) == ("float", 8)
        and one.get("strategy") in ("tensor", "channel", "token")
        for one in parts
    )


def _remove_wrappers(model: Any) -> None:
    """Those that compressed-tensors leaves behind, which would send every call to the fallback."""
    quantizer: Any = getattr(model, "hf_quantizer", None)
    if getattr(quantizer, "use_fp8_kernel", False):  # so it has nothing to decompress
        quantizer.compressor.remove_decompression_hook(model)
    # On transformers 5.17, dequantized modules are set up for offloading, and round their inputs.
    elif any(type(module._parameters) is not dict for module in model.modules()):
        import_module("compressed_tensors.offload").remove_dispatch(model, onload_tensors=True)
        for module in model.modules():
            vars(module).pop("forward", None)
