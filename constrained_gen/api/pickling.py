"""Until its importers take this from `pickles.old`."""

from constrained_gen.pickles.old import from_version_2

__all__ = ["from_version_2"]
