import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from constrained_gen.tables import json_rows, source
from constrained_gen.tables.source import ReadOptions
from constrained_gen.tables.table import Prompter, Table
from tests.test_text_files import SENTENCES

CELLS = [
    {"id": "007", "prompt": "Café, thé; 5 €"},
    {"id": "2", "prompt": 'Two\nlines, and "quotes"'},
    {"id": "3", "prompt": "=1+1 {id}"},
]


def table(delimiter=",", **options):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n", **options)
    writer.writerows([CELLS[0].keys(), *(row.values() for row in CELLS)])
    return file.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CELLS)


@pytest.fixture
def rows(tmp_path):
    def read(data, name="rows.csv", column=None, template=None, **options):
        path = tmp_path / name
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return list(Table(path, Prompter(column, template), ReadOptions(**options)).rows())

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table()),
        ("a.csv", table(";")),
        ("a.csv", table(quoting=csv.QUOTE_ALL).rstrip()),
        ("a.csv", "sep=;\n" + table(";")),
        ("a.csv", "Reviews, March\n\n" + table(";").replace("\n2", "\n;\n\n2") + ";\n"),
        ("a.csv", "Reviews,\n,\n" + table()),
        ("a.csv", table().replace("\n3", "\nid,prompt\n3")),
        ("a.TSV", table("\t")),
        ("a.txt", table("|")),
        ("a.jsonl", "\n" + LINES + " \n"),
        ("a", LINES),
        ("a.json", json.dumps(CELLS, ensure_ascii=False)),
        ("a.txt", json.dumps(CELLS, ensure_ascii=False, indent=2)),
        ("a.json", "\n".join(json.dumps(row, ensure_ascii=False, indent=2) for row in CELLS)),
    ],
)
def test_saved_files_read_like_clean_ones(rows, name, content, end, encoding):
    data = content.replace("\n", end).encode(encoding)
    found = rows(data, name)
    assert found == rows(gzip.compress(data), name + ".gz")
    meant = [(index, cells, cells["prompt"], None) for index, cells in enumerate(CELLS)]
    assert [row[:4] for row in found] == meant


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (" PROMPT ,id\nhi,1\n", ["hi"]),
        ('Prompt\nHello, you; all\n"a, b"\n', ["Hello, you; all", "a, b"]),
        ('id, "prompt"\n1, "a, b"\n', ["a, b"]),
        ('id\tprompt\n1\t"Hi" she said\n2\ta 5" nail\n', ['"Hi" she said', 'a 5" nail']),
        ("Prompt,prompt\na,b\n", ["b"]),
        ("prompt\n" + "x" * 200_000, ["x" * 200_000]),
        ("id,prompt\n1,a\nID, Prompt\n2,b\n", ["a", "b"]),
        ('id,prompt,n\n1,"Well, he said "hi""\n2,b,3\n', [None, "b"]),
        ("编号,prompt\n1,a\n".encode("utf-16-le"), ["a"]),
        ("编号,prompt\n1,a\n".encode("utf-16-be"), ["a"]),
        ('id,prompt\n1, "Good, cheap"\n2,"a, b" \n3, c\n', ["Good, cheap", "a, b", " c"]),
        ('id;prompt;n\n1;\t"a\n; ""b"" " ; "c;d"\n2; "Hi" he said', ['a\n; "b" ', ' "Hi" he said']),
        ('id,prompt\n1,"a, ""b"" , c"\n', ['a, "b" , c']),
        ('id, "name, full",prompt\n1,a,b\n', ["b"]),
        ("prompt\nprompt\nPrompt\na\n", ["prompt", "Prompt", "a"]),
        (
            "prompt\nprompt, please\na\nBe quick; prompt\n",
            ["prompt, please", "a", "Be quick; prompt"],
        ),
        ("id,prompt\n1,a\n\n2,prompt\n3,b\n", ["a", "prompt", "b"]),
        ("prompt,kind\na,reply\nb,prompt\nc,reply\n", ["a", "b", "c"]),
        ("prompt,kind\n\na,reply\n\nb,prompt\n\nc,reply\n", ["a", "b", "c"]),
    ],
    ids=range(19),
)
def test_typed_files(rows, content, expected):
    assert [row.prompt for row in rows(content)] == expected


@pytest.mark.parametrize(
    "notes",
    [
        "Prompt,Is it positive?\nModel,tiny\n\n",
        "Prompt,Is it positive?\nModel,tiny\n",
        "Model;tiny;\nprompt;short;\n;;\n",
        "prompt,short\nmodel,tiny\n",
        "Prompt\n" + "A line of it.\n" * 8 + "\n",
    ],
)
@pytest.mark.parametrize("body", ["id,prompt\n1,Good\n", "prompt,a,b\nGood,x,y\n"])
def test_notes_above_the_header_that_name_the_column(rows, notes, body):
    line = notes.count("\n") + 1
    with pytest.raises(ValueError, match=f"both line . and line {line} could be the header"):
        rows(notes + body)
    assert [row.prompt for row in rows(notes + body, header_line=line)] == ["Good"]


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("é", "cp1252"),
        ("„Spaß“ 5 € ½", "cp1252"),
        ("€", "utf-8"),
        ("😀😀 \u200b™", "utf-8"),
        ("Ã©", "utf-8"),
    ],
)
def test_a_few_late_characters_decide_the_encoding(rows, words, encoding):
    data = "prompt\n" + ("x" * 99_999 + "\n") * 3 + words
    assert rows(data.encode(encoding))[-1].prompt == words


@pytest.mark.parametrize(("encoding", "words"), SENTENCES.items())
@pytest.mark.parametrize(("before", "times"), [(0, 1), (0, 2000), (3000, 1)])
def test_code_pages(rows, encoding, words, before, times):
    texts = ["The box came on time, and nothing in it was broken."] * before + [words] * times
    data = "id;prompt\r\n" + "".join(f"{at};{one}\r\n" for at, one in enumerate(texts))
    assert [row.prompt for row in rows(data.encode(encoding))] == texts


@pytest.mark.parametrize("damage", [b"\xe9", b"\xe2\x80", "é".encode() + b"\x92"])
def test_damaged_utf_8_is_never_garbled(rows, damage):
    data = b"prompt\ncaf" + damage + "\nété\n日本\n".encode()
    with pytest.raises(ValueError, match=r"it is UTF-8, but not at .*caf.*--encoding utf-8"):
        rows(data)
    first, *others = rows(data, encoding="utf-8")
    assert "Line 2 is not valid utf-8" in first.error
    assert [row.prompt for row in others] == ["été", "日本"]


@pytest.mark.parametrize("encoding", ["cp1252", "cp1251"])
def test_a_row_of_utf_8_among_others_fails(rows, encoding):
    line = f"{SENTENCES[encoding]}\n"
    *others, last = rows(f"prompt\n{line * 20}".encode(encoding) + line.encode())
    assert {row.prompt for row in others} == {SENTENCES[encoding]}
    assert "Line 22 is UTF-8" in last.error


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-32", "utf-32-be"])
def test_wide_characters(rows, encoding):
    assert [row.cells for row in rows((table() * 9).encode(encoding))] == CELLS * 9


@pytest.mark.parametrize("chunk", [1, 2, 7, 2**16])
def test_an_array_is_read_wherever_its_chunks_end(rows, monkeypatch, chunk):
    monkeypatch.setattr(json_rows, "_CHUNK", chunk)
    items = [{"prompt": 'a"],\U0001f642', "n": [-1.5e30, None, True]}, 1.5e30, "bare", CELLS[1]]
    found = rows(json.dumps(items, indent=1), "a.json")
    assert [row.cells for row in found] == [items[0], {}, {"prompt": "bare"}, CELLS[1]]
    assert "line 10 is not like" in found[1].error


@pytest.mark.parametrize(("name", "option"), [("a.jsonl", "header_line"), ("a.csv", "sheet")])
def test_an_option_of_another_format_is_refused(rows, name, option):
    with pytest.raises(ValueError, match="does not apply"):
        rows("prompt\na", name, **{option: 1})


def test_an_accent_after_many_rows_with_a_nul(rows):
    assert rows("prompt\n" + ("x" * 50 + "\0\n") * 3000 + "é")[-1].prompt == "é"


def test_no_cell_is_lost(rows):
    (row,) = rows(",a,a,prompt,\n0,1,2,hi,\n")
    assert row.cells == {"column 1": "0", "a": "1", "a 2": "2", "prompt": "hi"}
    (row,) = rows("a,,prompt,column 2\n0,1,hi,2\n")
    assert list(row.cells.values()) == ["0", "1", "hi", "2"]


def test_a_title_in_brackets_is_no_json_array(rows):
    assert [row.prompt for row in rows('[export]\n{"prompt": "a"}', "a.jsonl")] == [None, "a"]


def test_another_encoding(rows):
    assert rows("prompt\nПривет".encode("cp1251"), encoding="cp1251")[0].prompt == "Привет"


def test_a_template_never_evaluates(rows):
    data = 'Name,a.b,Order ID\n"{a.b} {0.__class__} \\1",{name},7\n'
    (row,) = rows(data, template='{{"x": {name}}} {a.b} {order id}')
    assert row.prompt == '{"x": {a.b} {0.__class__} \\1} {name} 7'
    with pytest.raises(ValueError, match=r"has no column 'name\.__class__'"):
        rows(data, template="{name.__class__}")


@pytest.mark.parametrize(
    ("name", "bad", "words"),
    [
        ("a.csv", b"2,a,b", "Line 3 has 3 cells"),
        ("a.csv", b"2,", "no text in 'prompt'"),
        ("a.jsonl", b'{"prompt": "a', "Line 2 is not valid JSON"),
        ("a.jsonl", b"[" * 100_000, "Line 2 is not valid JSON"),
        ("a.jsonl", b"7", "Line 2 is not an object"),
        ("a.jsonl", b'{"text": "a"}', "no column"),
        ("a.jsonl", b'{"prompt": null}', "no text"),
    ],
    ids=range(7),
)
def test_a_bad_row_is_only_a_bad_row(rows, name, bad, words):
    head, good = (b"id,prompt\n", "1,é\n") if name == "a.csv" else (b"", '{"prompt": "é"}\n')
    first, second, third = rows(head + good.encode() + bad + b"\n" + good.encode(), name)
    assert (first.prompt, second.prompt, third.prompt) == ("é", None, "é")
    assert words in second.error


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "", "has no rows"),
        ("a.csv", "prompt\n", "has no rows"),
        ("a.csv", "Title\nid;text\n1;a\n", "no column 'prompt'; it has 'id', 'text'"),
        ("a.csv", "prompt,prompt\na,b\n", "Rename all but one"),
        ("a.csv", "Prompt,PROMPT\na,b\n", "Rename all but one"),
        ("a.csv", "Prompt\nid,prompt\n1,a\n", "both line 1 and line 2 could be the header"),
        ("a.csv", "prompt,a;prompt\n1,2;3\n", "can be split at ',' or at ';'"),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: a quote opens"),
        ("a.csv", 'id,prompt\n1,"a\n2,"b"\n', "line 2: a quote opens"),
        ("a.tsv", 'id\tprompt\n1\t"Hi\n2\tb\n3\t27"\n', "lines 2 to 4, could be one row"),
        ("a.csv", "id,prompt\n1,a\nprompt,id\nb,2\n", "line 3, is a second header"),
        ("a.csv", b"PK\x03\x04...", "is a workbook"),
        ("a.csv", "prompt\nab".encode("utf-16")[:-1], "as utf-16"),
        ("a.json", '[{"prompt": "a"},\n{"prompt" "b"}]', "line 2, is not valid JSON"),
        ("a.json", '[{"prompt": "a"}', "Expecting ',' or"),
        ("a.json", '[{"prompt": "a"},', "is not valid JSON"),
        ("a.json", '[{"prompt": ' + "[" * 5000, "is not valid JSON"),
        ("a.json", "[]", "has no rows"),
        ("a.csv.gz", gzip.compress(b"prompt\na\n", mtime=0)[:-6], "damaged gzip"),
        ("a.parquet.gz", gzip.compress(b"PAR1", mtime=0), "Run gunzip"),
        ("a.csv.bz2", b"BZh91AY&SY", "not with gzip"),
        ("a.jsonl", '{"text": "a"}', "it has 'text'"),
        ("a.jsonl", "prompt\na\n", "Line 1 is not valid JSON"),
        ("a.parquet", "PAR1", "as Parquet"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_an_ambiguous_file_is_refused(rows, name, content, words):
    with pytest.raises(ValueError, match=words):
        rows(content, name)


def test_the_limit_on_a_line(rows, monkeypatch):
    monkeypatch.setattr(source, "ROW_CHARACTERS", 50)
    with pytest.raises(ValueError, match="line 2, is over the limit of 50"):
        rows("prompt\n" + "x" * 60)
    assert len(rows(json.dumps(["x" * 30] * 9), "a.json")) == 9
    with pytest.raises(ValueError, match="line 1, is over the limit of 50"):
        rows(json.dumps(["x" * 60]), "a.json")


def parquet(columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json.gz", "a.parquet"])
@pytest.mark.extended
def test_reading_streams(tmp_path, name):
    def peak(count):
        texts = [f"{index} " + "x" * 1000 for index in range(count)]
        data = {
            "a.csv": "\n".join(["prompt", *texts]).encode(),
            "a.jsonl": "\n".join(json.dumps({"prompt": one}) for one in texts).encode(),
            "a.json.gz": gzip.compress(json.dumps([{"prompt": one} for one in texts]).encode()),
            "a.parquet": parquet({"prompt": texts}),
        }
        (tmp_path / name).write_bytes(data[name])
        tracemalloc.start()
        try:
            assert sum(1 for _ in Table(tmp_path / name, Prompter(), ReadOptions()).rows()) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(300) + 200_000 > peak(3000)  # the extra rows are 2.7 MB
