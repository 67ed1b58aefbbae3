"""Tiny checkpoints in each quantized format, laid out as those on the Hub are."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

GROUP = 128
_FP8 = torch.float8_e4m3fn


def save_bitsandbytes(model, folder, **options):
    model.save_pretrained(folder / "dense")
    given = {"quantization_config": BitsAndBytesConfig(**options)}
    AutoModelForCausalLM.from_pretrained(folder / "dense", **given).save_pretrained(folder)


def save_by_layer(model, folder, quantize, settings):
    """`quantize` gives the tensors that replace a projection's weight."""
    tensors = {}
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight"):
            layer = name.removesuffix("weight")
            tensors |= {layer + key: one.contiguous() for key, one in quantize(weight).items()}
        else:
            tensors[name] = weight.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    dtype = str(model.dtype).removeprefix("torch.")
    config = model.config.to_diff_dict() | {"quantization_config": settings, "dtype": dtype}
    (folder / "config.json").write_text(json.dumps(config))


def _rounded(weight, rows, columns, largest):
    """The weight divided by a scale for each block of that size, and those scales."""
    blocks = weight.float().unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / largest).to(weight.dtype)
    return (blocks / scales).clamp(-largest, largest).reshape(weight.shape), scales[:, 0, :, 0]


def _packed(values):
    """Each 8 numbers of a row, from -8 to 7, in an int32 with the first at its low end."""
    nibbles = (values.round().long() + 8).unflatten(1, (-1, 8))
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def fp8_blocks(weight):
    values, scales = _rounded(weight, GROUP, GROUP, 448)
    return {"weight": values.to(_FP8), "weight_scale_inv": scales.float()}


def compressed_fp8(weight):
    values, scales = _rounded(weight, 1, weight.shape[1], 448)
    return {"weight": values.to(_FP8), "weight_scale": scales}


def compressed_fp8_blocks(weight):
    values, scales = _rounded(weight, GROUP, GROUP, 448)
    return {"weight": values.to(_FP8), "weight_scale": scales}


def compressed_int4(weight):
    values, scales = _rounded(weight, 1, GROUP, 7)
    shape = torch.tensor(weight.shape)
    return {"weight_packed": _packed(values), "weight_scale": scales, "weight_shape": shape}


def gptq(weight):
    values, scales = _rounded(weight, 1, GROUP, 7)
    return {
        "qweight": _packed(values).T,
        "qzeros": _packed(torch.full(scales.T.shape, -1.0)),  # the format stores one less
        "scales": scales.T.half(),
        "g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // GROUP,
    }


def _compressed(layout, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


_FLOAT = {"type": "float", "num_bits": 8, "symmetric": True}
_GROUPS = {"strategy": "group", "group_size": GROUP}
# The arguments of `save_by_layer`.
FORMATS = {
    "fp8": (fp8_blocks, {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}),
    "compressed-fp8": (
        compressed_fp8,
        _compressed(
            "float-quantized",
            _FLOAT | {"strategy": "channel"},
            _FLOAT | {"strategy": "token", "dynamic": True},
        ),
    ),
    "compressed-fp8-blocks": (
        compressed_fp8_blocks,
        _compressed(
            "float-quantized",
            _FLOAT | {"strategy": "block", "block_structure": [GROUP, GROUP]},
            _FLOAT | _GROUPS | {"dynamic": True},
        ),
    ),
    "compressed-w4a16": (
        compressed_int4,
        _compressed("pack-quantized", {"type": "int", "num_bits": 4, "symmetric": True} | _GROUPS),
    ),
    "gptq": (
        gptq,
        {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
    ),
}
