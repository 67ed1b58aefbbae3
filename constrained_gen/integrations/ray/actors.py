"""The `map_batches` stage."""

from __future__ import annotations

import json
import pickle
from pathlib import Path
from typing import Any

import pyarrow

from constrained_gen.batch.answer import Answer
from constrained_gen.batch.job import window_size
from constrained_gen.batch.reading.prompts import listed, matching
from constrained_gen.batch.task import Task
from constrained_gen.integrations.ray.library import import_ray
from constrained_gen.models.pretrained import Checkpoint

# An Answer's first fields. Many datasets have a "text" of their own.
COLUMNS = ("output", "finish", "error")


def stage(
    model: str | Path,
    constraint: Any,
    *,
    column: str = "prompt",
    workers: int | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    max_new_tokens: int | None = None,
) -> dict[str, Any]:
    """Keywords for `Dataset.map_batches` that add the columns `output`, `finish` and `error`.

    `model` is a Hub name, or a folder that every node has. `constraint` is a `Constraint` or
    anything that `json_schema` takes. Each of `workers` actors loads the model and compiles the
    constraint once, on a GPU of its own if the cluster has any; `device` ("cpu" or "cuda")
    overrides that. By default there is one actor per GPU, or one in all. `batch_size` limits
    the rows that an actor runs at once.
    """
    import_ray()
    if not isinstance(model, str | Path):
        raise TypeError("stage() takes a model's name or folder, since each actor loads its own.")
    counts = {"workers": workers, "batch_size": batch_size, "max_new_tokens": max_new_tokens}
    for name, count in counts.items():
        if count is not None and (type(count) is not int or count < 1):
            raise ValueError(f"{name} must be a whole number of 1 or more, got {count!r}.")
    settings = {"max_new_tokens": max_new_tokens} if max_new_tokens else {}
    task = Task("generate", _portable(constraint), settings)
    return stage_of(task, str(model), column, workers, device, batch_size)


def stage_of(
    task: Task,
    model: str,
    column: str,
    workers: int | None,
    device: str | None,
    batch_size: int | None,
    dtype: str | None = None,
    revision: str | None = None,
) -> dict[str, Any]:
    ray = import_ray()
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f"Ray assigns the GPUs, so the device is cpu or cuda, not {device!r}.")
    if not ray.is_initialized():
        raise RuntimeError("stage() looks at the cluster's GPUs. Call ray.init() first.")
    gpus = 0 if device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
    device = device or ("cuda" if gpus else "cpu")
    checkpoint = Checkpoint(str(Path(model).resolve()) if Path(model).is_dir() else model, revision)
    # As bytes: unpickling a Constraint compiles it, which only the actors should do.
    recipe = ray.cloudpickle.dumps(task)
    return {
        "fn": Actor,
        "fn_constructor_args": (checkpoint, recipe, column, device, dtype, batch_size),
        "compute": ray.data.ActorPoolStrategy(size=workers or gpus or 1),
        "batch_size": window_size(batch_size),
        "batch_format": "pyarrow",
        "num_cpus": 1,
        "num_gpus": int(device == "cuda"),
    }


def _portable(constraint: Any) -> Any:
    """A schema's file is read here, since the other nodes may not have it."""
    from constrained_gen.schema.sources import json_spec

    return (
        json.loads(json_spec(constraint).schema)
        if isinstance(constraint, str | Path)
        else constraint
    )


class Actor:
    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: bytes,
        column: str,
        device: str,
        dtype: str | None,
        batch_size: int | None,
    ):
        from constrained_gen.batch.worker import load_worker

        self._column = column
        self._worker = load_worker(checkpoint, device, dtype, pickle.loads(recipe), batch_size)

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        for name in COLUMNS:
            if name in batch.column_names:
                raise ValueError(f"The stage adds a column {name!r}. Rename the dataset's own.")
        answers = self.answers(dict(enumerate(self._prompts(batch))))
        for field, name in enumerate(COLUMNS):
            cells = [answer[field] for answer in answers]
            batch = batch.append_column(name, pyarrow.array(cells, pyarrow.string()))
        return batch

    def answers(self, prompts: dict[int, Any]) -> list[Answer]:
        found: dict[int, Answer] = {}
        for some in self._worker.answers(prompts):
            found |= some
        return [found[number] for number in prompts]

    def _prompts(self, batch: pyarrow.Table) -> list[Any]:
        found = matching(batch.column_names, self._column)
        if len(found) != 1:
            raise ValueError(
                f"The dataset has {'more than one' if found else 'no'} column {self._column!r}; "
                f"it has {listed(batch.column_names)}. Pass column=."
            )
        return list(batch[found[0]].to_pylist())
