import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from constrained_gen.tables.source import ReadOptions
from constrained_gen.tables.table import Prompter, Table


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("csv") / "rows.csv"

    def read(text):
        path.write_bytes(text.encode())
        return list(Table(path, Prompter(), ReadOptions()).rows())

    return read


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r'"say \"hi\" now"', 'say "hi" now'),
        (r'"\"Yes\", she said"', '"Yes", she said'),
        (r'"a \",\" b"', 'a "," b'),
        (r'"it is 15\""', 'it is 15"'),
        ('"one \\"a\\"\ntwo"', 'one "a"\ntwo'),
        (r'"C:\\temp\\ \"x\""', r'C:\temp\ "x"'),
        (r'"\\server\share \"x\""', r'\\server\share "x"'),
        (r"say \"hi\" now", 'say "hi" now'),
        # A backslash is no escape in a file that is well formed without.
        (r'"C:\temp\"', "C:\\temp\\"),
        (r'"{""a"": ""\""b\"" \\""}"', r'{"a": "\"b\" \\"}'),
        (r'{"a": "\"b"}', r'{"a": "\"b"}'),
        ('"Hi" he said. "Bye"', '"Hi" he said. "Bye"'),
        ("a\0b", "a\0b"),
        ('"é\0\nb"', "é\0\nb"),
    ],
)
def test_quotes_and_backslashes(rows, delimiter, written, meant):
    lines = [["id", "prompt", "n"], ["1", written, "x"], ["2", '"b"', "y"], ["3", "c", "z"]]
    found = rows("".join(delimiter.join(line) + "\n" for line in lines))
    assert [(row.prompt, row.cells["n"]) for row in found] == [(meant, "x"), ("b", "y"), ("c", "z")]


def test_escapes_in_the_header(rows):
    (row,) = rows('"the \\"id\\"","prompt"\n"1","a"\n')
    assert row.cells == {'the "id"': "1", "prompt": "a"}


@settings(max_examples=60)
@given(st.lists(st.text('ab"\\, \n', max_size=6).map("<{}".format), min_size=1, max_size=4))
def test_what_the_csv_module_writes_is_read(rows, texts):
    for first, options in (("a", {}), ('a "b" c', {"escapechar": "\\", "doublequote": False})):
        file = io.StringIO()
        writer = csv.writer(file, quoting=csv.QUOTE_ALL, **options)
        writer.writerows([("id", "prompt"), *enumerate([first, *texts])])
        assert [row.prompt for row in rows(file.getvalue())] == [first, *texts]


@pytest.mark.parametrize(
    "text",
    [
        'id,prompt\n1,"Best ever\n2,meh\n3,screen is 15"\n',
        'id;prompt\n1;"Best ever\n\n3;screen is 15"\n4;"a;b"\n',
        'id,prompt\nann,"Best, ever\nbob,meh, really\neve,screen is 15"\n',
        'id, prompt\n1, "Best ever\n2, meh\n3, screen is 15"\n',
        'prompt,stars\n"Best ever,5\nmeh,\nscreen is 15",4\n',
        'id|prompt|size\n1|"Best ever|big\n2|meh|small\n3|fine|15"\n',
        'id,prompt\n1,"Best ever\n2,meh,so so\n3,screen is 15"\n',
    ],
)
def test_stray_quotes_merge_no_rows(rows, text):
    with pytest.raises(ValueError, match="lines 2 to 4, could be one row or several"):
        rows(text)


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ('1,"Hi Bob\nThanks, Al"', "Hi Bob\nThanks, Al"),
        ('pos,"Hi Bob\nThanks, Al"', "Hi Bob\nThanks, Al"),
        ('1,"Hi Bob\nthanks,Al"', "Hi Bob\nthanks,Al"),
        ('1,"Sum it:\n2,3\nPlease."', "Sum it:\n2,3\nPlease."),
        ('1,"One line\n"', "One line\n"),
        ('"1","Best ever\n2,meh"', "Best ever\n2,meh"),
    ],
)
def test_a_cell_of_several_lines(rows, line, meant):
    assert [row.prompt for row in rows(f"id,prompt\n{line}\n")] == [meant]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("id,prompt,\n1,a,\n2,Good, but slow\n", "Line 3 has 3 cells"),
        ("prompt;;\na;;\nGood;but slow;\n", "Line 3 has 3 cells"),
        ("id,prompt,note\n1,a,b\n2,Good,but slow,\n", "Line 3 has 4 cells"),
        ("id,prompt,note,\n1,a,b,\n2,Good, but slow,\n", "Line 3 has 4 cells"),
        ('id,prompt\n1,a\n2,"He said "hi" to me"\n', "Line 3 has a stray quote"),
        ('id,prompt\n1,a\n"2","Hi" she said\n', "Line 3 has a stray quote"),
    ],
)
def test_a_row_that_may_have_lost_text_fails(rows, text, words):
    first, second = rows(text)
    assert (first.prompt, second.prompt) == ("a", None)
    assert words in second.error


@pytest.mark.parametrize(
    "text",
    [
        "id,prompt,note\n1,a,x,\n2,b,y,\n",
        "id,prompt,note,,\n1,a,x,,\n2,b,y\n",
        "id,prompt,note\n1,a,x\n2,b,,,\n",
        "id,prompt\n1,a\n2,b,,\n",
    ],
)
def test_empty_cells_at_the_end_are_no_fault(rows, text):
    assert [row.prompt for row in rows(text)] == ["a", "b"]
