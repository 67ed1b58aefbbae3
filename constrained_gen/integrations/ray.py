"""Constrained generation as a stage of Ray Data, and a batch job on it. Needs the `ray` extra."""

from __future__ import annotations

import json
import logging
import math
import os
import pickle
import socket
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import pyarrow

from constrained_gen.batch.job import Answered, Rows, window_size
from constrained_gen.batch.task import Answer, Task
from constrained_gen.models.pretrained import Checkpoint
from constrained_gen.schema.sources import json_spec
from constrained_gen.tables.records import listed, matching
from constrained_gen.tables.table import Row

__all__ = ["stage"]

# An Answer's first fields. Many datasets have a "text" of their own.
COLUMNS = ("output", "finish", "error")
_PROFILE_COLUMNS = ("fields", "review")

_LOCAL_ENVIRONMENT = {
    # Despite its name, this holds on Linux too. Without it, Ray replaces a loopback address by
    # the one that routes to 8.8.8.8, and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# The default is 30% of the machine's memory. Prompts beyond this size spill to disk.
_OBJECT_STORE_BYTES = 2**28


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
    profile: Any = None,
) -> dict[str, Any]:
    """Keywords for `Dataset.map_batches` that add the columns `output`, `finish` and `error`.

    `model` is a Hub name, or a folder that every node has. `constraint` is a `Constraint` or
    anything that `json_schema` takes. Each of `workers` actors loads the model and compiles the
    constraint once, on a GPU of its own if the cluster has any; `device` ("cpu" or "cuda")
    overrides that. By default there is one actor per GPU, or one in all. `batch_size` limits
    the rows that an actor runs at once. With a `profile`, or its file, the stage is `extract`, and
    also adds `fields`, as JSON, and `review`, which lists the pointers of those that are flagged.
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
    task = Task("generate" if profile is None else "extract", constraint, settings)
    return _keywords(task if profile is None else task.with_profile(profile), pool, column)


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
        self._has_profile = task.profile is not None
        self._worker = load_worker(pool.checkpoint, pool.device, pool.dtype, task, pool.batch_size)

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        for name in COLUMNS + _PROFILE_COLUMNS * self._has_profile:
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
        if self._has_profile:
            fields = [
                answer.fields or {"": {"confidence": 0, "review": True}} for answer in answers
            ]
            flagged = [[at for at, one in own.items() if one.get("review", True)] for own in fields]
            batch = batch.append_column("fields", pyarrow.array(map(json.dumps, fields)))
            batch = batch.append_column(
                "review", pyarrow.array(flagged, pyarrow.list_(pyarrow.string()))
            )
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


def import_ray() -> Any:
    try:
        import ray
        import ray.data
    except ImportError as error:
        raise ImportError(
            f"Ray Data is not installed ({error}). In a clone, run: pip install '.[ray]'"
        ) from error
    return ray


@contextmanager
def connected(address: str, workers: int | None) -> Iterator[None]:
    """`address` is "local", "auto", or a head node's host and port."""
    if not address or "://" in address:
        raise ValueError(
            f"Ray Data cannot use the address {address!r}. Run the command on a node of the "
            "cluster, with --ray auto or --ray HOST:PORT."
        )
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    # Ray's core logs an error about the arguments of every actor that Ray Data makes.
    environment = {"RAY_BACKEND_LOG_LEVEL": os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")}
    with patch.dict(os.environ, environment | (_LOCAL_ENVIRONMENT if address == "local" else {})):
        ray = import_ray()
        try:
            if address == "local":
                _start_local(ray, workers or 1, quiet)
            else:
                _join(ray, address, quiet)
            yield
        finally:
            ray.shutdown()


def _join(ray: Any, address: str, options: dict[str, Any]) -> None:
    host, _, port = address.rpartition(":")
    try:
        if host:  # Ray itself keeps trying a wrong address for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, **options)
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"Cannot join Ray at {address!r}. Check the address, or leave it out to start a "
            f"local Ray. {error}"
        ) from error


def _start_local(ray: Any, workers: int, options: dict[str, Any]) -> None:
    from ray._private import node, ray_constants

    # Ray may have been imported before the variable was set. And even with the dashboard and the
    # statistics off, the dashboard's process starts and asks three clouds' metadata services where
    # it is. No setting stops that, so the process is left out; Ray Data does not need it.
    with (
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None),
    ):
        ray.init(
            "local",
            include_dashboard=False,
            # At least one each, or the last workers would wait for ever.
            num_cpus=max(ray._private.utils.get_num_cpus(), workers),
            resources={"TPU": 0},  # finding a TPU leads to Google's metadata service
            object_store_memory=_OBJECT_STORE_BYTES,
            **options,
        )
