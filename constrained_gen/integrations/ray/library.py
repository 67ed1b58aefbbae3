"""Importing Ray, which is optional."""

from __future__ import annotations

from typing import Any


def import_ray() -> Any:
    try:
        import ray
        import ray.data
    except ImportError as error:
        raise ImportError(
            f"Ray Data is not installed ({error}). In a clone, run: pip install '.[ray]'"
        ) from error
    return ray
