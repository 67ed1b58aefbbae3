"""Neither a web page nor another client gets at a server's model or its prefix cache."""

import json

import pytest

from constrained_gen.server import create_app
from tests.server.serving import HELLO, PATH, serving

BODY = json.dumps({"messages": HELLO, "max_tokens": 1})


def status(served, **headers):
    headers = {"content-type": "text/plain"} | headers
    return served.http.post(PATH, content=BODY, headers=headers).status_code


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://page.example"},
        {"origin": "https://page.example", "content-type": "application/json"},
        {"origin": "null"},
        {"origin": "http://203.0.113.5"},
        {"origin": "http://localhost.page.example"},
        {"origin": "http://["},
        {"origin": "http://page.example:8000", "host": "page.example:8000"},
        {"host": "page.example"},
        {"host": "127.0.0.1.page.example"},
    ],
)
def test_a_foreign_page_is_refused(served, headers):
    assert status(served, **headers) == 403
    error = served.http.get("/v1/models", headers=headers).json()["error"]
    assert error["code"] == "forbidden_origin" and "--allowed-hosts" in error["message"]


@pytest.mark.parametrize(
    "headers",
    [
        {},
        *({"host": host} for host in ("localhost:8000", "[::1]:80", "10.0.0.7", "llm:8000")),
        {"host": "host.docker.internal"},
        {"origin": "http://localhost:3000"},
        {"origin": "http://10.0.0.7:8000", "host": "10.0.0.7:8000"},
    ],
)
def test_programs_and_local_pages_are_served(served, headers):
    assert status(served, **headers) == 200


@pytest.mark.slow
def test_a_key_or_a_list_admits_other_names(chat_tokenizer):
    foreign = {"host": "llm.example", "origin": "https://app.example"}
    with serving(chat_tokenizer, allowed_hosts=["LLM.example", "app.example"]) as served:
        assert (status(served, **foreign), status(served, host="page.example")) == (200, 403)
    with serving(chat_tokenizer, api_key="k") as served:
        assert status(served, **foreign, authorization="Bearer k") == 200
        assert status(served, **foreign) == 401
        for hosts in (["https://app.example"], ["*"], "app.example"):
            with pytest.raises((TypeError, ValueError), match="name"):
                create_app(served.llm, allowed_hosts=hosts)


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key"])
def test_clients_share_no_cache(served, field):
    def cached(**scope):
        chat = [{"role": "user", "content": f"{field} {'Q' * 99}"}]
        return served.create(chat, max_tokens=1, **scope).usage.prompt_tokens_details.cached_tokens

    scopes = [{field: "a"}, {field: "b"}, {}]
    assert [cached(**one) for one in scopes] == [0, 0, 0]
    assert all(cached(**one) >= 96 for one in scopes)
