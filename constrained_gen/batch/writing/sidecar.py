"""The file beside the output that says which job wrote it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from constrained_gen.batch.reading.source import VERSION
from constrained_gen.batch.writing.files import replacing


class Sidecar(NamedTuple):
    version: int
    fingerprint: dict[str, Any]
    # Digests of the CSV or Parquet file as the job wrote it. While one replaces another, both.
    tables: tuple[str, ...] = ()
    encoding: str | None = None  # of the input, since another chardet may guess another

    def changes(self, fingerprint: dict[str, Any]) -> list[str]:
        """A setting that an older version lacks counts as not given."""
        before = self.fingerprint
        return [name for name in fingerprint | before if before.get(name) != fingerprint.get(name)]

    def write(self, output: Path) -> None:
        stored = {name: value for name, value in self._asdict().items() if value}
        with replacing(path_of(output)) as partial:
            partial.write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")


def path_of(output: Path) -> Path:
    return output.with_name(output.name + ".job.json")


def read(output: Path, start_over: str) -> Sidecar:
    path = path_of(output)
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored["version"]) in range(1, VERSION + 1):
            fingerprint, tables = dict(stored["fingerprint"]), tuple(stored.get("tables", ()))
            return Sidecar(version, fingerprint, tables, stored.get("encoding"))
    except FileNotFoundError:
        raise ValueError(
            f"{output} exists, and there is no {path.name} to say which job wrote it. {start_over}"
        ) from None
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"Cannot resume {output}: {path.name} is damaged. {start_over}") from None
    raise ValueError(
        f"Cannot resume {output}: it has format version {version}, and this release reads "
        f"versions up to {VERSION}. Upgrade constrained_gen."
    )
