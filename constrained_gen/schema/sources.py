"""From what users pass as a schema to a JSON schema."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter


def load(source: Any) -> tuple[Any, Any]:
    if isinstance(source, Mapping | bool):
        return source, None
    if isinstance(source, str) and source.lstrip().startswith("{"):
        return json.loads(source), None
    if isinstance(source, str | os.PathLike):
        return json.loads(Path(source).read_bytes()), None
    return TypeAdapter(source).json_schema(), source
