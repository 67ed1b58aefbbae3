"""Constrained generation as a stage of Ray Data. Needs the `ray` extra."""

from constrained_gen.integrations.ray.actors import stage

__all__ = ["stage"]
