import datetime as dt
import subprocess
import sys
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from constrained_gen.tables.source import ReadOptions
from constrained_gen.tables.table import Prompter, Table

NANOS = 1_706_745_600_123_456_789
STAMP = "2024-02-01T00:00:00.123456789"
NS = pa.timestamp("ns")
# By name: the type, a value, and that value in JSON.
COLUMNS = {
    "day": (pa.date32(), dt.date(2024, 2, 1), "2024-02-01"),
    "far": (pa.date32(), 2_932_897, "10000-01-01"),
    "price": (pa.decimal128(9, 2), Decimal("1.10"), "1.10"),
    "blob": (pa.binary(), b"\xff", "/w=="),
    "score": (pa.float32(), float("inf"), None),
    "count": (pa.uint64(), 2**64 - 1, 2**64 - 1),
    "at": (NS, NANOS, STAMP),
    "before": (NS, -1, "1969-12-31T23:59:59.999999999"),
    "zoned": (pa.timestamp("ns", "+01:00"), NANOS, "2024-02-01T01:00:00.123456789+01:00"),
    "nowhere": (pa.timestamp("ms", "Mars/Base"), 0, "1970-01-01 00:00:00.000Z"),
    "time": (pa.time64("ns"), 1, "00:00:00.000000001"),
    "took": (pa.duration("ns"), 10**9 + 1, "0:00:01.000000001"),
    "Finish": (pa.dictionary(pa.int32(), pa.string()), "a", "a"),
    "events": (pa.list_(pa.struct({"at": NS})), [{"at": NANOS}, None], [{"at": STAMP}, None]),
    "seen": (pa.map_(pa.string(), NS), [("a", NANOS)], [["a", STAMP]]),
    "nothing": (pa.null(), None, None),
}


def typed(prompts):
    """Every second row is null."""
    columns = {
        name: pa.array([None if row % 2 else value for row in range(len(prompts))], kind)
        for name, (kind, value, _) in COLUMNS.items()
    }
    return pa.table({"prompt": prompts, **columns})


def read(path):
    return list(Table(path, Prompter(), ReadOptions()).rows())


def test_cells_become_json(tmp_path):
    chat = [{"role": "user", "content": "hi"}]
    pq.write_table(typed([chat, None]), tmp_path / "rows.pq")
    first, second = read(tmp_path / "rows.pq")
    assert first.cells == {"prompt": chat} | {name: one[2] for name, one in COLUMNS.items()}
    assert first.prompt == chat and "no text" in second.error
    assert set(second.cells.values()) == {None}


@pytest.mark.slow
def test_pandas_is_not_needed(tmp_path):
    pq.write_table(typed(["a"]), tmp_path / "rows.parquet")
    code = """
import pathlib, sys
class NoPandas:
    def find_spec(self, name, *more):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas())
from constrained_gen.tables.source import ReadOptions
from constrained_gen.tables.table import Prompter, Table
print(list(Table(pathlib.Path(sys.argv[1]), Prompter(), ReadOptions()).rows()))
"""
    command = [sys.executable, "-c", code, tmp_path / "rows.parquet"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == f"{read(tmp_path / 'rows.parquet')}\n", done.stderr


def test_a_prompt_of_bytes(tmp_path):
    pq.write_table(pa.table({"prompt": ["é".encode(), b"\xe9"]}), tmp_path / "rows.parquet")
    first, second = read(tmp_path / "rows.parquet")
    assert first.prompt == "é" and "not UTF-8" in second.error


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (pa.array([dt.datetime(9999, 12, 31)]), "9999-12-31T00:00:00"),
        (pa.array([NANOS], NS), STAMP),
    ],
)
def test_the_timestamps_of_spark(tmp_path, value, text):
    table, path = pa.table({"prompt": ["a"], "until": value}), tmp_path / "rows.parquet"
    pq.write_table(table, path, flavor="spark", store_schema=False)
    assert read(path)[0].cells["until"] == text


def test_columns_keep_their_types_through_a_resume_and_a_retry(job, tmp_path, monkeypatch):
    def check():
        given, written = pq.ParquetFile(job.input).read(), pq.ParquetFile(job.output).read()
        assert written.column_names[-6:-3] == ["events", "seen", "nothing"]
        for name in given.column_names:
            copy = written["input.Finish" if name == "Finish" else name]
            assert copy.type == given[name].type
            assert (
                copy.cast("string").equals(given[name].cast("string"))
                if name == "Finish"
                else copy.equals(given[name])
            )
        return written["finish"].to_pylist()

    monkeypatch.setattr("constrained_gen.batch.writing.tables._GROUP_BYTES", 1000)
    job.input, job.output = tmp_path / "rows.parquet", tmp_path / "out.parquet"
    pq.write_table(typed(["a", "b", "", "c", "d"]), job.input, row_group_size=3)
    assert job.run() == 3
    job.output.unlink()
    journal = tmp_path / "out.parquet.rows.jsonl"
    journal.write_bytes(journal.read_bytes()[:1000])
    assert job.run() == 3
    assert check().index("failed") == 2
    pq.write_table(typed(["a", "b", "mended", "c", "d"]), job.input)
    assert job.run("--retry-failed") == 0
    assert check() == ["complete"] * 5


@pytest.fixture
def parts(tmp_path):
    def write(files):
        for name, content in files.items():
            (path := tmp_path / "parts" / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, dict):
                pq.write_table(pa.table(content), path)
            else:
                path.write_bytes(content)
        return tmp_path / "parts"

    return write


def test_a_folder_of_parts(job, parts, tmp_path, capsys):
    job.output, unset = tmp_path / "out.parquet", "__HIVE_DEFAULT_PARTITION__"
    job.input = parts({
        "year=2024/zip=007/part-10.snappy.parquet": {"prompt": ["c"], "n": [3], "new": [b"\xff"]},
        "year=2024/zip=007/part-2.snappy.parquet": {"prompt": ["a", "b"], "n": [None, None]},
        "year=2024/zip=007/.part-2.snappy.parquet.crc": b"crc",
        "year=2025/zip=a%2Fb/000000_0": {"n": [4], "prompt": ["d"]},
        "year=2025/zip=a%2Fb/000000_1": {"prompt": pa.array([], pa.string())},
        f"year={unset}/zip=1/0.parquet": {"prompt": ["e"], "n": [5]},
        "_temporary/0/part-0.parquet": {"prompt": ["left over"]},
        "_SUCCESS": b"",
        "year=2024_$folder$": b"",
    })  # fmt: skip
    assert job.run() == 0
    written = pq.read_table(job.output)
    assert written.select(["prompt", "n", "new", "year", "zip"]).to_pydict() == {
        "prompt": ["a", "b", "c", "d", "e"],
        "n": [None, None, 3, 4, 5],
        "new": [None, None, b"\xff", None, None],
        "year": [2024, 2024, 2024, 2025, None],
        "zip": ["007", "007", "007", "a/b", "1"],
    }
    parts({"_SUCCESS": b"again"})
    assert job.run() == 0
    (job.input / "year=2025").rename(job.input / "year=2026")
    assert job.run() == 1 and "another input" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        job.run("--output", job.input / "out.parquet")


def test_a_dataset_that_pyarrow_wrote(tmp_path):
    table = pa.table({"prompt": list("abc"), "city": ["São Paulo", "a=b", None], "n": [-1, 0, 10]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["city", "n"])
    found = sorted((row.cells for row in read(tmp_path)), key=lambda cells: cells["prompt"])
    assert found == table.to_pylist()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"_SUCCESS": b""}, "has no Parquet files"),
        ({"a.parquet": {"prompt": ["a"]}, "b.csv": b"prompt\nb"}, r"b\.csv as Parquet"),
        ({"a.parquet": {"prompt": ["a"]}, "b.parquet": b""}, r"b\.parquet as Parquet"),
        ({"a.parquet": {"prompt": ["a"]}, "b.parquet": {"prompt": [1]}}, "does not fit the other"),
        ({"a.parquet": {"prompt": ["a"]}, "_delta_log/0.json": b"{}"}, "Delta Lake"),
    ],
)
def test_a_folder_that_is_refused(parts, files, words):
    with pytest.raises((ValueError, OSError), match=words):
        read(parts(files))


def test_a_part_that_changes_under_the_job(parts):
    folder = parts({"a.parquet": {"prompt": ["a"]}, "b.parquet": {"prompt": ["b"]}})
    rows = Table(folder, Prompter(), ReadOptions()).rows()
    next(rows)
    parts({"b.parquet": {"prompt": ["another"]}})
    with pytest.raises(OSError, match=r"b\.parquet changed while the job ran"):
        next(rows)
