"""`doctor`: what would go wrong with a model and its tokenizer, and what to do about it."""

from constrained_gen.diagnosis.checks import doctor

__all__ = ["doctor"]
