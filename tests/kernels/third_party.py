"""The ways in which other libraries patch a model. All change the process, so use your own."""

import json
import multiprocessing
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.kernels.models import decoded_logits, tiny_qwen3_next
from tests.simulated_devices import PRELOADED

PRELOADED.extend(["fla.modules", "fla.ops.gated_delta_rule", "liger_kernel.transformers"])

LIGER_ROUTES = ["class", "instance", "auto"]

# As on the Hub, the RMSNorm layer is Liger's. The other two use Liger for want of a compiler.
_HUB_SOURCE = """
import torch
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction


class layers:
    class Norm(torch.nn.Module):
        can_torch_compile = True

        def forward(self, hidden_states):
            return LigerRMSNormFunction.apply(hidden_states, self.weight, self.variance_epsilon)

    class Silu(torch.nn.Module):
        can_torch_compile = True

        def forward(self, input):
            return LigerSiLUMulFunction.apply(input, torch.ones_like(input))

    class Rotary(torch.nn.Module):
        can_torch_compile = True

        def forward(self, q, k, cos, sin, unsqueeze_dim=1):
            return LigerRopeFunction.apply(q, k, cos, sin)
"""


def liger():
    return pytest.importorskip("liger_kernel.transformers")


def apply_liger(model=None, model_type="qwen2"):
    getattr(liger(), f"apply_liger_kernel_to_{model_type}")(model=model)
    return model


def ligered(route, original, folder):
    """A model with the weights of `original`, patched by one of `LIGER_ROUTES`."""
    original.save_pretrained(folder)
    if route == "auto":
        return liger().AutoLigerKernelForCausalLM.from_pretrained(folder)
    if route == "class":
        apply_liger(None, original.config.model_type)
    model = AutoModelForCausalLM.from_pretrained(folder)
    return apply_liger(model, original.config.model_type) if route == "instance" else model


def lose_weights(model, norms=True, mlps=True):
    """Replaces modules with new ones, as Liger up to 0.3.0 did to a loaded model."""
    for layer in model.model.layers:
        if norms:
            layer.input_layernorm = liger().LigerRMSNorm(model.config.hidden_size)
        if mlps:
            layer.mlp = liger().LigerSwiGLUMLP(model.config)
    return model


def hub_repository(folder):
    """Writes a kernel repository, and returns its path."""
    liger()
    pytest.importorskip("kernels", minversion="0.16", exc_type=ImportError)
    backend = "cuda" if torch.version.cuda else "cpu"
    build = folder / "fused" / "build" / f"torch-{backend}"
    build.mkdir(parents=True)
    (build / "__init__.py").write_text(_HUB_SOURCE)
    metadata = {
        "name": "fused",
        "id": "_fused_test",
        "version": 1,
        "license": "MIT",
        "python-depends": [],
        "backend": {"type": backend},
    }
    (build / "metadata.json").write_text(json.dumps(metadata))
    return folder / "fused"


def kernelize(model, folder):
    """Applies Hub kernels from a local repository, through the real `kernels` package."""
    repository = hub_repository(folder)
    import kernels

    # `kernels` asks a CUDA device for its capability, so without one it is told of another kind.
    device = "cuda" if torch.cuda.is_available() else "xpu"
    mapping = {
        name: {device: kernels.LocalLayerRepository(repository, layer_name=layer)}
        for name, layer in {"RMSNorm": "Norm", "SiLU": "Silu", "rotary_pos_emb": "Rotary"}.items()
    }
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        return kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device=device)


def wire_in_fla():
    """Call before Qwen3-Next is imported: makes transformers send CPU tensors to fla.

    It did so up to 5.17. Newer versions keep a table of devices, which this empties.
    """
    pytest.importorskip("fla.ops.gated_delta_rule")
    from transformers.integrations import hub_kernels

    getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}).clear()
    if not torch.cuda.is_available() and not hasattr(hub_kernels, "_PACKAGE_TO_DISTRIBUTION"):
        pytest.skip("this transformers uses fla only on a machine with a GPU")


def without_fla(folder):
    """Saves a tiny Qwen3-Next and returns its logits, from a process that cannot import fla."""
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    process = context.Process(target=_save_without_fla, args=(folder,))
    process.start()
    process.join()
    return torch.load(folder / "expected.pt")


def _save_without_fla(folder):
    sys.modules["fla"] = None
    model = tiny_qwen3_next()
    model.save_pretrained(folder)
    torch.save(decoded_logits(model), folder / "expected.pt")
