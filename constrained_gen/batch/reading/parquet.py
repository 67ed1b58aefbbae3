"""Parquet."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from constrained_gen.batch.reading.records import Record, plain


def records(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Without a buffer size, a whole row group is read at once; it may be the whole file.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
            names = file.schema_arrow.names
            if len(set(names)) < len(names):
                raise ValueError("two columns have the same name")
            for batch in file.iter_batches(batch_size=256, use_threads=False):
                for index in range(len(batch)):
                    try:
                        record = Record(plain(batch.slice(index, 1).to_pylist()[0]))
                    except (ValueError, OverflowError) as error:  # such as the year 10000
                        record = Record({}, f"A cell cannot be read: {error}.")
                    yield record
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cause = str(error).rstrip(".")
        raise ValueError(f"Cannot read {path} as Parquet: {cause}. Write it again.") from None
