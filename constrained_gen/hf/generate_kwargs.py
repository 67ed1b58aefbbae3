"""The dict that `Constraint.generate_kwargs` returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from transformers import StoppingCriteriaList

from constrained_gen.hf.refusals import PAGED, PagedRefused

_CRITERIA = "stopping_criteria"
_BATCHING_PARAMETERS = ("record_timestamps", "slice_inputs")  # in transformers 5, and in 4


class Keyword(str):
    """A keyword that refuses to be passed to transformers' continuous batching.

    `generate_batch` drops keywords without a look at their values, so only a name can notice.
    To bind a keyword, Python compares it with each parameter of the function, and some are
    peculiar to `generate_batch` and its manager's `add_request`.
    """

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if type(other) is str and other in _BATCHING_PARAMETERS:
            raise PagedRefused(PAGED)
        return super().__eq__(other)


class GenerateKwargs(dict[str, Any]):
    """`stopping_criteria` is a list for the caller to add to, but a key only once it is asked for.

    Frameworks pass that keyword themselves, and Python refuses one that is given twice.
    """

    def __missing__(self, key: str) -> Any:
        if key != _CRITERIA:
            raise KeyError(key)
        return self.setdefault(key, StoppingCriteriaList())

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key == _CRITERIA else super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def copy(self) -> GenerateKwargs:
        return GenerateKwargs(self)

    def __or__(self, other: Mapping[str, Any]) -> GenerateKwargs:  # type: ignore[override]
        return GenerateKwargs({**self, **other})

    def __ror__(self, other: Mapping[str, Any]) -> GenerateKwargs:  # type: ignore[override]
        return GenerateKwargs({**other, **self})
