"""The sampler protocol of outlines 0.x, safe on any device. Nothing here imports outlines."""

from constrained_gen.integrations.outlines.adapter import OutlinesSampler
from constrained_gen.integrations.outlines.bias import bias_logits
from constrained_gen.integrations.outlines.samplers import beam_search, greedy, multinomial

__all__ = ["OutlinesSampler", "beam_search", "bias_logits", "greedy", "multinomial"]
