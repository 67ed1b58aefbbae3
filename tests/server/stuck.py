"""Specs that never compile. A sandbox's process imports this, so it does without torch."""

from constrained_gen.schema.specs import RegexSpec
from constrained_gen.server.sandbox import Target

IN_PYTHON, HOLDING_THE_GIL = RegexSpec("python"), RegexSpec("native")


class Stuck(Target):
    def compile(self, spec):
        while spec == IN_PYTHON:
            pass
        if spec == HOLDING_THE_GIL:
            sum(range(10**15))
        return super().compile(spec)
