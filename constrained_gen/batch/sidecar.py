"""The file beside the output that says which job wrote it."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

VERSION = 1
START_OVER = "To start over, delete it or choose another --output."


def path_of(output: Path) -> Path:
    return output.with_name(output.name + ".job.json")


def write(output: Path, fingerprint: dict[str, Any]) -> None:
    """Comes before the first row, so a half-written one is simply written again."""
    with path_of(output).open("w", encoding="utf-8") as file:
        file.write(json.dumps({"version": VERSION, "fingerprint": fingerprint}, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())


def check(output: Path, fingerprint: dict[str, Any]) -> None:
    """Raise unless `output` was written by the job that has this fingerprint."""
    path = path_of(output)
    try:
        stored = json.loads(path.read_bytes())
        version = stored["version"]
        before = dict(stored["fingerprint"]) if version == VERSION else None
    except FileNotFoundError:
        raise ValueError(
            f"{output} exists, and there is no {path.name} to say which job wrote it. {START_OVER}"
        ) from None
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"Cannot resume {output}: {path.name} is damaged. {START_OVER}") from None
    if before is None:
        raise ValueError(
            f"Cannot resume {output}: it has format version {version}, and this release reads "
            f"version {VERSION}. Upgrade constrained_gen."
        )
    changed = [name for name in fingerprint | before if before.get(name) != fingerprint.get(name)]
    if changed:
        raise ValueError(
            f"Cannot resume {output}: it was begun with another {' and another '.join(changed)}. "
            f"{START_OVER}"
        )
