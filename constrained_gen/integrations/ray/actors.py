"""The `map_batches` stage, and a job's rows through it and back, in order."""

from __future__ import annotations

import json
import logging
import math
import pickle
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pyarrow

from constrained_gen.batch.answer import Answer
from constrained_gen.batch.job import Answered, Rows, window_size
from constrained_gen.batch.reading.records import listed, matching
from constrained_gen.batch.reading.table import Row
from constrained_gen.batch.task import Task
from constrained_gen.integrations.ray.cluster import import_ray
from constrained_gen.models.pretrained import Checkpoint
from constrained_gen.schema.sources import json_spec

# An Answer's first fields. Many datasets have a "text" of their own.
COLUMNS = ("output", "finish", "error")


class Pool(NamedTuple):
    """The actors: what each of them loads, and where it runs."""

    checkpoint: Checkpoint
    workers: int | None
    device: str | None
    batch_size: int | None
    dtype: str | None = None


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
    if isinstance(constraint, str | Path):  # read here, since other nodes may not have the file
        constraint = json.loads(json_spec(constraint).schema)
    settings = {"max_new_tokens": max_new_tokens} if max_new_tokens else {}
    pool = Pool(Checkpoint(str(model)), workers, device, batch_size)
    return _keywords(Task("generate", constraint, settings), pool, column)


def _keywords(task: Task, pool: Pool, column: str) -> dict[str, Any]:
    device, (model, revision) = pool.device, pool.checkpoint
    ray = import_ray()
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f"Ray assigns the GPUs, so the device is cpu or cuda, not {device!r}.")
    if not ray.is_initialized():
        raise RuntimeError("stage() looks at the cluster's GPUs. Call ray.init() first.")
    gpus = 0 if device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
    device = device or ("cuda" if gpus else "cpu")
    checkpoint = Checkpoint(str(Path(model).resolve()) if Path(model).is_dir() else model, revision)
    pool = pool._replace(checkpoint=checkpoint, device=device)
    return {
        "fn": Actor,
        # As bytes: unpickling a Constraint compiles it, which only the actors should do.
        "fn_constructor_args": (pool, ray.cloudpickle.dumps(task), column),
        "compute": ray.data.ActorPoolStrategy(size=pool.workers or gpus or 1),
        "batch_size": window_size(pool.batch_size),
        "batch_format": "pyarrow",
        "num_cpus": 1,
        "num_gpus": int(device == "cuda"),
    }


class Actor:
    def __init__(self, pool: Pool, pickled_task: bytes, column: str):
        from constrained_gen.batch.worker import load_worker

        assert pool.device
        task, self._column = pickle.loads(pickled_task), column
        self._worker = load_worker(pool.checkpoint, pool.device, pool.dtype, task, pool.batch_size)

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        for name in COLUMNS:
            if name in batch.column_names:
                raise ValueError(f"The stage adds a column {name!r}. Rename the dataset's own.")
        found = matching(batch.column_names, self._column)
        if len(found) != 1:
            raise ValueError(
                f"The dataset has {'more than one' if found else 'no'} column {self._column!r}; "
                f"it has {listed(batch.column_names)}. Pass column=."
            )
        answers = self.answers(dict(enumerate(batch[found[0]].to_pylist())))
        for field, name in enumerate(COLUMNS):
            cells = [answer[field] for answer in answers]
            batch = batch.append_column(name, pyarrow.array(cells, pyarrow.string()))
        return batch

    def answers(self, prompts: dict[int, Any]) -> list[Answer]:
        found: dict[int, Answer] = {}
        for some in self._worker.answers(prompts):
            found |= some
        return [found[number] for number in prompts]


class BatchActor(Actor):
    """Rows travel as JSON, since one file may mix text and chat messages."""

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        prompts = dict(map(json.loads, batch[self._column].to_pylist()))
        return pyarrow.table({"answer": list(map(json.dumps, self.answers(prompts)))})


def on_ray(
    rows: Rows, count: int, task: Task, pool: Pool, modules: Iterable[ModuleType], local: bool
) -> Iterator[Answered]:
    """Only the prompts are sent. `modules` are pickled by value, so no worker need import them."""
    ray = import_ray()
    for module in modules:
        ray.cloudpickle.register_pickle_by_value(module)
    keywords = _keywords(task, pool, "prompt")
    workers = keywords["compute"].min_size
    _reserve(keywords, workers, ray.cluster_resources(), local)
    _configure(ray.data.DataContext.get_current())

    # One block is one task. A small job gets small blocks, so that every worker has some.
    size = min(keywords["batch_size"], math.ceil(count / workers))
    # Through the object store, so the nodes need no shared disk, and a lost task can be redone.
    prompts, blocks = (json.dumps([row.number, row.prompt]) for row in rows()), []
    while window := list(islice(prompts, size)):
        blocks.append(ray.put(pyarrow.table({"prompt": window})))
    keywords.update(fn=BatchActor, batch_size=None)
    dataset = ray.data.from_arrow_refs(blocks).map_batches(**keywords)
    return _answers(ray, dataset, rows())


def _answers(ray: Any, dataset: Any, rows: Iterator[Row]) -> Iterator[Answered]:
    try:
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
            yield [(next(rows), Answer(*json.loads(one))) for one in block["answer"].to_pylist()]
    except ray.data.exceptions.ExecutionTimeoutError as error:
        raise RuntimeError(
            "Ray has returned no rows for too long: workers are missing, slow, or dying on the "
            "same rows. Lower --batch-size, or raise RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S; "
            "the command resumes."
        ) from error
    except ray.exceptions.RayError as error:
        # Ray's message is the worker's whole traceback.
        cause = str(error).strip().rpartition("\n")[2].rstrip(".")
        raise RuntimeError(
            f"A Ray worker failed: {cause}. Once that is mended, the same command resumes."
        ) from error


def _reserve(keywords: dict[str, Any], workers: int, has: dict[str, float], local: bool) -> None:
    kind = "GPU" if keywords["num_gpus"] else "CPU"
    count = int(has.get(kind, 0))
    if workers > count:
        problem = f"Each worker takes a {kind}, and Ray has {count} for {workers}"
        if local:
            raise ValueError(f"{problem}. Lower --workers, or pass --device cpu.")
        print(f"constrained-gen: {problem}; the rest wait for more nodes", file=sys.stderr)
    elif local and kind == "CPU":
        keywords["num_cpus"] = count // workers  # Ray gives torch this many threads


def _configure(context: Any) -> None:
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.max_consecutive_actor_init_deaths = 2  # a worker may be lost while it loads, too
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
