"""Each format's ordinary forms, judged by jsonschema's checkers or by pydantic."""

import datetime as dt
import json
import random

import pydantic as p
import pytest

import constrained_gen as cg
from benchmarks.harness.judge import fault
from constrained_gen.automata.regular import addresses, formats, terms

DOMAINS = [
    "internationalbusinessmachines.com",
    "cs.dept.uni.ac.uk",
    "a.b.internationalbusinessmachines.co.uk",
    "my-long-load-balancer-0123456789abcdef.elb.us-east-1.amazonaws.com",
    "web-0.nginx.default.svc.cluster.eu.example.org",
    "docs--preview.Example.COM",
    "163.com",
    "vpce-0123456789abcdef0-abcdefgh-us-east-1a.vpce-svc-0123.us-east-1.vpce.amazonaws.com",
    "a" * 63 + ".museum",
]
HOSTS = [*DOMAINS, "localhost", "a" * 63, ".".join(["a" * 63] * 3 + ["a" * 61])]
HOSTS += ["0." * 32 + "ip6.arpa"]
BAD_HOSTS = ["", "-a.com", "a-.com", "a..com", "a_b.com", "a" * 64, ".".join(["a" * 63] * 4)]
NAMES = ["a", "first.last+tag", "o'brien", "a=b", "x" * 64, "y" * 30 + "." + "z" * 30]
EMAILS = [*(f"a@{domain}" for domain in DOMAINS), *(f"{name}@example.com" for name in NAMES)]
URLS = [
    *(f"https://{domain}/a" for domain in DOMAINS),
    "http://user:pw@[2001:db8::1]:8080/a%20b?c=d#e",
    "http://[::ffff:10.0.0.1]",
]
URIS = [*URLS, "mailto:a@b.c", "urn:isbn:0451450523", "file:///a", "data:text/plain;base64,QQ=="]
IRIS = ["https://例え.jp/パス?q=（é）"]

FORMS = {
    "email": ([*EMAILS, "root@localhost", "a@xn--bcher-kva.example"], ["a"]),
    "idn-email": ([*EMAILS, "josé@münchen.de", "실례@실례.테스트"], ["é"]),
    "hostname": ([*HOSTS, "xn--bcher-kva.example", "r3---sn-a.example.com"], BAD_HOSTS),
    "idn-hostname": (
        [
            *HOSTS,
            "bücher.example",
            "пример.рф",
            "例え.テスト",
            "www.süd-straße.de",
            "παράδειγμα.gr",
            "kraftfahrzeug-versicherung-münchen.de",
            "tiếngviệt.vn",
            "مثال.إختبار",
            "उदाहरण.परीक्षा",
            "ตัวอย่าง.ไทย",
            "հայերեն.am",
        ],
        ["ab--c.com", "Ü.de", "ü" * 60, "-ü.de"],
    ),
    "ipv4": (["0.0.0.0", "255.255.255.255"], ["256.0.0.1", "01.1.1.1"]),
    "ipv6": (
        [
            "::",
            "1::",
            "2001:DB8:0:0:8:800:200C:417A",
            "64:ff9b::192.0.2.33",
            "0:0:0:0:0:ffff:1.2.3.4",
        ],
        ["1::2::3", "1:2:3:4:5:6::1.2.3.4", "1:2:3:4:5:1.2.3.4"],
    ),
    "time": (["00:00:00z", "23:59:59.999999999999+14:00"], ["24:00:00Z", "10:00:00"]),
    "date-time": (["1985-04-12t23:20:50.52-00:00"], ["1985-04-12 23:20:50Z"]),
    "duration": (["P4DT12H30M5S", "P2W", "PT31536000S", "PT0S", "P1Y2M"], ["P", "P1DT"]),
    "uuid": (["2EB8AA08-aa98-11ea-b4aa-73b441d16380"], ["2eb8aa08aa9811eab4aa73b441d16380"]),
    "uri": (URIS, ["/a", "http://a b"]),
    "uri-reference": ([*URIS, "", "../a?b", "#c", "//a/b"], ["a b"]),
    "iri": ([*IRIS, "urn:a:b"], ["/é"]),
    "iri-reference": ([*IRIS, "/é#ü"], ["\\"]),
    "uri-template": (["/a/{b:1}/{+c}{?d,e*}", "/städte/{name}"], ["/{a"]),
    "json-pointer": (["", "/", "/a~1b/0/ é"], ["a", "/~"]),
    "relative-json-pointer": (["0", "1/a", "10/a", "2#"], ["/a", "01"]),
    "regex": (
        [r"^[0-5][b-y]{2,5}?\b", r"^(?=.*\d)[^<>&]{10,20}$", r"(a(b(c|\u00e9)))+", r"[-+^a]"],
        ["[z-a]", "a{5,2}", "a{30,20}", "(", "a**"],
    ),
}


def spelt(text):
    return json.dumps(text, ensure_ascii=False)


@pytest.mark.parametrize("name", FORMS)
def test_ordinary_forms_are_admitted(tokenizer, name):
    schema, (good, bad) = {"format": name}, FORMS[name]
    constraint = cg.json_schema(schema, tokenizer)
    assert [text for text in good + bad if fault(schema, spelt(text)) is None] == good
    assert [text for text in good + bad if constraint.accepts(spelt(text))] == good


@pytest.mark.parametrize(
    ("python_type", "good", "bad"),
    [
        (p.EmailStr, EMAILS, ["a@com", "a@b.Test", "a@ab--c.com", "a..b@c.com"]),
        (p.NameEmail, [f"Ann Lee <{email}>" for email in EMAILS], ["Ann <a@b.local>"]),
        (p.HttpUrl, URLS, ["http://xn--a.com", "http://a.1"]),
        (dt.timedelta, ["PT31536000S"], ["PT9999999999S"]),
    ],
)
def test_so_are_those_of_python_types(tokenizer, python_type, good, bad):
    constraint = cg.json_schema(python_type, tokenizer)
    assert len(p.TypeAdapter(list[p.OnErrorOmit[python_type]]).validate_python(good + bad)) == len(
        good
    )
    assert [text for text in good + bad if constraint.accepts(spelt(text))] == good


def sample(term, draw):
    """A random match, with most repeats at their limit, where walks on a budget never get."""
    if isinstance(term, terms.Chars):
        return chr(draw.randint(*draw.choice(term.ranges)))
    if isinstance(term, terms.Words):
        return draw.choice(sorted(term.texts)).decode()
    parts = term.parts
    if isinstance(term, terms.Alt):
        parts = [draw.choice([part for part in parts if part is not addresses.PUNYCODE])]
    elif isinstance(term, terms.Repeat):
        high = term.low + 2 if term.high is None else term.high
        parts = parts * draw.choice([high, high, draw.randint(term.low, high)])
    return "".join(sample(part, draw) for part in parts)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", sorted(formats.KNOWN))
def test_the_longest_forms_are_valid(name):
    draw, term = random.Random(0), formats.format_term(name, wide=False)
    for _ in range(10 if "iri" in name else 300):  # that checker is slow
        assert fault({"format": name}, spelt(sample(term, draw))) is None


@pytest.mark.parametrize(
    ("python_type", "build"),
    [
        (p.NameEmail, addresses.named_email),
        (p.HttpUrl, lambda: addresses.url(("http", "https"), False, False, False, True)),
        (p.AnyUrl, lambda: addresses.url((), False, False, False, False)),
        (p.PostgresDsn, lambda: addresses.url(("postgres",), True, True, False, False)),
    ],
)
def test_so_are_the_longest_of_python_types(python_type, build):
    draw, adapter = random.Random(0), p.TypeAdapter(python_type)
    for _ in range(300):
        adapter.validate_python(sample(build(), draw))
