"""Labels as people save them."""

import datetime
import json

import numpy as np
import openpyxl
import pytest
from babel import Locale

import constrained_gen as cg
from constrained_gen.api.constraint import compiled_of
from constrained_gen.tasks.learning.fields import Fields
from constrained_gen.tasks.learning.labels import read_labels
from tests.learning.results import Invoice

FIRST = Invoice(
    company="Müller",
    total=1234.5,
    due_date="2025-06-23",
    paid=True,
    kind="credit_note",
    address={"city": "Oslo", "zip": "1500"},
    tags=["a", "b"],
    items=[{"name": "tea", "price": 2}],
)
MEANT = [("one", FIRST), ("two", Invoice(company="B", total=1500, due_date="2025-04-03"))]
HEAD = "text,company,total,due_date,paid,kind,address.city,address.zip,tags,items\n"
ITEMS = '"[{""name"": ""tea"", ""price"": 2}]"'


def read(given, schema=Invoice, locale=None):
    return [one[:2] for one in read_labels(given, Fields(schema), locale)]


def invoices(given, **more):
    return [(text, Invoice(**value)) for text, value in read(given, **more)]


def saved(folder, content, name="labels.csv", encoding="utf-8"):
    (folder / name).write_bytes(content.encode(encoding))
    return folder / name


@pytest.mark.parametrize(
    "content",
    [
        f'{HEAD}one,Müller,1234.5,2025-06-23,true,credit_note,Oslo,1500,"[""a"", ""b""]",'
        f"{ITEMS}\ntwo,B,1500,2025-04-03,,,,,,\n",
        "Labels of June\r\n\r\nID;Text;COMPANY;Total;Due date;Paid;Kind;Address.City;Address.Zip;"
        'Tags;Items\r\n7;one;Müller ;1.234,50 €;23.06.2025;Yes;Credit note;Oslo;1500;"a; b";'
        f"{ITEMS}\r\n;;;\r\n8;two;B;1.500;03.04.2025\r\n",
        f'{HEAD}one,Müller,"$1,234.50",6/23/2025,TRUE,CREDIT_NOTE,Oslo,1500,a;b,{ITEMS}\n'
        'two,B,"1,500",4/3/2025,,,,,,\n',
    ],
    ids=["plain", "German", "American"],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_column_for_each_field(tmp_path, content, encoding):
    assert invoices(saved(tmp_path, content, encoding=encoding)) == MEANT


def test_pairs_json_lines_and_a_column_of_json(tmp_path):
    data = [(text, value.model_dump(mode="json")) for text, value in MEANT]
    nested = "\n".join(json.dumps({"text": text, "value": value}) for text, value in data)
    flat = "\n".join(json.dumps({"text": text} | value) for text, value in data)
    cells = "\n".join('{},"{}"'.format(t, json.dumps(v).replace('"', '""')) for t, v in data)
    assert invoices(MEANT) == invoices(iter(data)) == MEANT
    assert invoices(saved(tmp_path, nested, "a.jsonl")) == MEANT
    assert invoices(str(saved(tmp_path, flat, "b.jsonl"))) == MEANT
    assert invoices(saved(tmp_path, f"text,value\n{cells}")) == MEANT


def test_a_workbook(tmp_path):
    book, items = openpyxl.Workbook(), '[{"name": "tea", "price": 2}]'
    for row in (
        ["Labels"],
        [],
        HEAD.strip().split(","),
        ["one", "Müller", 1234.5, FIRST.due_date, True, "credit note", "Oslo", 1500, "a\nb", items],
        ["two", "B", 1500, datetime.datetime(2025, 4, 3)],
    ):
        book.active.append(row)
    book.save(path := tmp_path / "labels.xlsx")
    assert invoices(path) == MEANT
    book.active["C5"] = "unknown"
    book.save(path)
    with pytest.raises(ValueError, match=r"row 5 of labels.xlsx: .*total"):
        read(path)


def test_texts_in_files_and_in_another_column(tmp_path):
    saved(tmp_path, "A text.", "a.txt")
    assert read(saved(tmp_path, "file,label\na.txt,YES"), {"enum": ["yes", "no"]}) == [
        ("A text.", "yes")
    ]
    assert read([(tmp_path / "a.txt", 3)], int) == [("A text.", 3)]
    path, schema = (
        saved(tmp_path, "body,text,value\nb,c,3"),
        {"properties": {"text": {}, "value": {"type": "integer"}}},
    )
    assert read(cg.LabelFile(path, column="body"), schema) == [("b", {"text": "c", "value": 3})]


def test_an_ambiguous_cell_needs_the_locale(tmp_path):
    path = saved(tmp_path, f"{HEAD}one,A,,03/04/2025")
    with pytest.raises(ValueError, match=r"line 2 of labels.csv: '03/04/2025' may be .* locale"):
        read(path)
    assert read(path, locale=Locale("en", "GB"))[0][1]["due_date"] == "2025-04-03"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            f"{HEAD}one,A\n\ntwo,B,lots\nthree,,3",
            r"(?s)2 of 3.*line 4 of labels.csv: .*total.*line 5 of labels.csv: .*company",
        ),
        (f"{HEAD}one,A,#DIV/0!", "error #DIV/0!"),
        (HEAD.replace("paid", "paid,paid") + "one,A", "'paid 2', which is like"),
        ('{"text": "a", "company": "A", "totl": 3}', "'totl', which is like"),
        (f"{HEAD},A", "line 2 of labels.csv: The row has no text"),
        (f'{HEAD}one,A,,,,,,,"a, b"', "one item or several"),
        (f"{HEAD}one,A,,,,,,,,[{{", "line 2 of labels.csv: .* not valid JSON"),
        (HEAD.replace("total", "totl") + "one,A", "no column 'total'; it has .*'totl'"),
        ("body,value\na,b", "no column 'text'.*--column"),
        (
            '\n{"text": "a", "value": {"company": "A", "totl": 3}}',
            "line 2 of labels.csv: .* no field '/totl'",
        ),
        ('{"text": "a", "value": {"company": 5}}', "line 1 of labels.csv: .*company"),
        (
            '{"text": "a", "value": {"company": "A"}}\n{"text": ',
            "line 2 of labels.csv: .* not valid JSON",
        ),
    ],
)
def test_what_does_not_fit_is_named_with_its_row(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(saved(tmp_path, content))


def test_a_row_without_a_label_is_no_empty_answer(tmp_path):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    assert read(saved(tmp_path, "text,a\none,"), schema) == [("one", {})]
    for line in (
        '{"text": "one", "value": {}}',
        '{"text": "one", "id": 1, "label": "x", "a": null}',
    ):
        assert read(saved(tmp_path, line), schema) == [("one", {})]
    with pytest.raises(ValueError, match=r"line 3 of labels.csv: It has no label"):
        read(saved(tmp_path, "text,value\none,{}\ntwo,"), schema)


def test_the_corrected_table_of_a_job(tmp_path):
    schema = {"type": "object", "properties": {"n": {"type": "number"}}}
    table = 'row,text,n,n.confidence,finish,error\n0,a,1.125,0.5,complete,\n1,b,"12,50",,failed,x'
    assert read(saved(tmp_path, table), schema) == [("a", {"n": 1.125}), ("b", {"n": 12.5})]
    with pytest.raises(ValueError, match=r"line 4 .* job failed"):
        read(saved(tmp_path, table + "\n2,c,,,failed,x"), schema)


def test_a_choice_of_digits(tokenizer):
    choice = compiled_of(cg.choice(["1", "2"], tokenizer))
    assert read([("one", 1)], choice) == [("one", "1")]
    with pytest.raises(ValueError, match=r"'3' does not fit .*\"2\""):
        read([("one", 3)], choice)


def test_values_from_a_data_frame():
    value = {"company": np.str_("A"), "total": np.nan, "paid": np.True_, "tags": np.array(["a"])}
    assert invoices([("one", value)]) == [("one", Invoice(company="A", paid=True, tags=["a"]))]


def test_pairs_that_do_not_fit():
    with pytest.raises(ValueError, match=r"(?s)label 1: .*company.*label 2: The text is empty"):
        read([MEANT[0], ("two", {}), (" ", FIRST)])
    with pytest.raises(TypeError, match="Item 0 is no such pair"):
        read(["one"])
    with pytest.raises(ValueError, match="no labels"):
        read([])
