"""A file's rows through the stage and back, in order. Only the prompts travel."""

from __future__ import annotations

import json
import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import pyarrow

from constrained_gen.batch.answer import Answer
from constrained_gen.batch.job import Answered, windows
from constrained_gen.batch.reading.table import Row
from constrained_gen.batch.task import Task
from constrained_gen.integrations.ray.actors import Actor, stage_of
from constrained_gen.integrations.ray.library import import_ray


class BatchActor(Actor):
    """Rows travel as JSON, since one file may mix text and chat messages."""

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        prompts = dict(map(json.loads, batch[self._column].to_pylist()))
        return pyarrow.table({"answer": list(map(json.dumps, self.answers(prompts)))})


def on_ray(
    rows: Callable[[], Iterator[Row]],
    count: int,
    task: Task,
    modules: Iterable[ModuleType],
    local: bool,
    **options: Any,
) -> Iterator[Answered]:
    """What the task takes from `modules` travels whole, so the workers need not import them."""
    ray = import_ray()
    for module in modules:
        ray.cloudpickle.register_pickle_by_value(module)
    keywords = stage_of(task, column="prompt", **options)
    workers = keywords["compute"].min_size
    _place(keywords, workers, ray.cluster_resources(), local)
    _configure(ray.data.DataContext.get_current())

    # One block is one task. A small job gets small blocks, so that every worker has some.
    size = min(keywords["batch_size"], math.ceil(count / workers))
    # Through the object store, so the nodes need no shared disk, and a lost task can be redone.
    blocks = [
        ray.put(pyarrow.table({"prompt": [json.dumps([one.number, one.prompt]) for one in window]}))
        for window in windows(rows(), size)
    ]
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


def _place(keywords: dict[str, Any], workers: int, has: dict[str, float], local: bool) -> None:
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
