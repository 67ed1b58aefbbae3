"""Importing Ray, and joining a cluster or starting one that stays on this machine."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

_LOCAL_ENVIRONMENT = {
    # Despite its name, this holds on Linux too. Without it, Ray replaces a loopback address by
    # the one that routes to 8.8.8.8, and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# The default is 30% of the machine's memory. Prompts beyond this size spill to disk.
_OBJECT_STORE_BYTES = 2**28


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
