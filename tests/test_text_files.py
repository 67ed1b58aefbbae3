import json

import pytest

from constrained_gen import text_files
from constrained_gen.errors import UnsupportedSchema
from constrained_gen.schema import sources

SENTENCES = {
    "cp1250": "Przesyłka dotarła szybko, jakość jest świetna.",
    "cp1251": "Посылка пришла быстро, всё работает отлично.",
    "cp1252": "Très bon café, livré à l’heure pour 5 €.",
    "cp1253": "Το δέμα έφτασε γρήγορα και όλα λειτουργούν.",
    "gbk": "快递很快，质量也很好，下次还会再买。",
    "big5": "這個產品的品質很好，我們都很喜歡。",
    "shift_jis": "配送が早くて、品質もとても良かったです。",
    "euc_kr": "배송이 빠르고 품질도 아주 좋습니다.",
    "mac_roman": "Le colis est arrivé très vite, et à un prix très modéré.",
    "utf-8-sig": "Schöne Grüße 😀",
    "utf-16": "Schöne Grüße 😀",
}


@pytest.mark.parametrize(("encoding", "words"), SENTENCES.items())
def test_a_schema_file(tmp_path, encoding, words):
    """In one line, so that the first accent comes after 300 KB of it."""
    for schema in ({"const": words}, {"title": "Some words. " * 25_000, "const": words}):
        (tmp_path / "a.json").write_bytes(json.dumps(schema, ensure_ascii=False).encode(encoding))
        assert sources.read_file(tmp_path / "a.json") == schema


@pytest.mark.parametrize("text", ["a\0b", "+AGE- ~{<:Ky~}", "\x1b[31mred", "ID3 é", "Ã©", ""])
def test_utf_8_that_looks_like_something_else(text):
    assert text_files.decode(text.encode(), "it") == text


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("été à Noël ".encode() + b"caf\xe9\n", "it is UTF-8, but not at"),
        (f"{SENTENCES['cp1252']}\n".encode("cp1252") * 3 + "café".encode(), "line 4 is UTF-8"),
        ("abc".encode("utf-16")[:-1], "truncated"),
    ],
    ids=range(3),
)
def test_damaged_text_is_refused(tmp_path, data, words):
    (tmp_path / "a.yaml").write_bytes(data)
    with pytest.raises(UnsupportedSchema, match=f"{words}.*Save it as UTF-8"):
        sources.read_file(tmp_path / "a.yaml")
