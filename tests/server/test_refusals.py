"""Bad requests get OpenAI's errors, and none makes the server open a file or fetch anything."""

import base64
import io
import json
import socket

import openai
import pytest
from PIL import Image

import constrained_gen as cg
from constrained_gen.server import create_app, limits, prompts
from constrained_gen.server.protocol import ApiError, chat_request
from tests.cases import SCHEMA
from tests.chat.templates import chatml, templated
from tests.server.serving import HELLO, PATH, fail_after_three_passes, formatted, serving
from tests.structural.cases import TOOLS

pytestmark = pytest.mark.slow  # a process tries each schema

IMPOSSIBLE = {"type": "object", "properties": {"a": False}, "required": ["a"]}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def data_url(size=(3, 2), format="PNG"):
    Image.new("1", size, 1).save(file := io.BytesIO(), format)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def tool(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"best_of": 2}, "best_of"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"modalities": ["text", "audio"]}, "modalities[1]"),
        ({"temperature": -1}, "temperature"),
        ({"n": limits.CHOICES + 1}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": 5}, "max_tokens"),
        ({"max_tokens": 2, "response_format": formatted(SCHEMA)}, "max_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stop": ""}, "stop[0]"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "assistant", "tool_calls": [tool(None)] * 5001}] * 2}, "messages"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        ({"messages": user({"type": "text"})}, "messages[0].content[0]"),
        ({"messages": user(image_part(data_url()))}, "messages"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": formatted(IMPOSSIBLE)}, "response_format"),
        ({"response_format": formatted({"type": "text"}), "stream": True}, "response_format"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag"),
        ({"tools": [*TOOLS, tool(IMPOSSIBLE)]}, "tools[3].function.parameters"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": tool(None)}, "tool_choice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_400_names_the_setting(served, body, param):
    error = served.refusal(**body)
    assert error["param"] == param and param in error["message"]


def test_a_body_of_nothing_but_errors(served):
    assert "200,000 invalid" in served.refusal(modalities=["smell"] * 200_000)["message"]


def test_null_and_harmless_settings_pass(served):
    body = {"audio": None, "stop": None, "tools": [], "user": "a", "store": False, "top_k": -1}
    assert served.post(**body).status_code == 200


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"[" * 9999, b'{"temperature": NaN}', b'{"a": "\\ud800"}', b"\xff"],
)
def test_a_body_that_is_no_request(served, content):
    response = served.http.post(PATH, content=content)
    assert (response.status_code, response.json()["error"]["type"]) == (
        400,
        "invalid_request_error",
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [3000, 10**6])
def test_a_prompt_past_the_context(served, stream, length):
    with pytest.raises(openai.BadRequestError, match="2,048") as caught:
        served.create([{"role": "user", "content": "Q" * length}], stream=stream)
    assert caught.value.code == "context_length_exceeded"


def test_a_reply_ends_with_the_context(served):
    reply = served.create([{"role": "user", "content": "Q" * 2020}], temperature=0, max_tokens=None)
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 2048)


def test_an_unknown_route(served):
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        served.client.embeddings.create(model="tiny", input="a")
    assert served.http.get(PATH).json()["error"]["message"].startswith("Method Not Allowed")


def test_a_failure_of_the_model_costs_only_its_request(served, monkeypatch):
    with monkeypatch.context() as patch:
        fail_after_three_passes(patch)
        with pytest.raises(openai.APIError, match="failed with RuntimeError; see its log"):
            served.chunks()
        with pytest.raises(openai.InternalServerError):
            served.create()
    assert served.create().choices


def test_no_file_is_opened(served, tmp_path):
    """Each would succeed, or fail otherwise, if the file were read."""
    (schema := tmp_path / "schema.json").write_text('{"const": 1}')
    (tmp_path / "rules.lark").write_text('WORD: "a"')
    path = str(schema)
    for body in (
        {"response_format": formatted(path)},
        {"response_format": formatted({"schema": path})},
        {"response_format": formatted({"json_schema": {"schema": path}})},
        {"response_format": formatted({"$ref": path})},
        {"response_format": formatted({"$ref": schema.as_uri()})},
        {"structured_outputs": {"json": path}},
        {"structured_outputs": {"json": json.dumps(path)}},
        {"structured_outputs": {"grammar": f'start: %json {{"$ref": "{schema.as_uri()}"}}'}},
        {"tools": [tool(path)]},
        {"tools": [tool({"$ref": schema.as_uri()})]},
        {"messages": user({"type": "image", "path": path})},
        {"messages": user({"type": "input_audio", "input_audio": {"data": path}})},
        {"messages": user({"type": "file", "file": {"filename": path}})},
    ):
        served.refusal(**body)
    for line in (".rules.WORD", "rules.WORD", "\\\n .rules.WORD", "common.rules.WORD"):
        error = served.refusal(structured_outputs={"grammar": f"%import {line}\nstart: WORD"})
        assert "from common only" in error["message"]


def test_nothing_is_fetched(served):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.json"
        served.refusal(response_format=formatted({"$ref": url}))
        served.refusal(response_format=formatted({"$id": url, "$ref": "b.json"}))
        served.refusal(structured_outputs={"grammar": f'start: %json {{"$ref": "{url}"}}'})
        served.refusal(messages=user({"type": "video_url", "video_url": {"url": url}}))
        served.post(response_format=formatted({"$schema": url, "const": 1}))
        with pytest.raises(ApiError, match="Nothing is fetched"):
            images_in(image_part(url))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def images_in(*parts):
    (message,) = prompts.messages_of(chat_request({"messages": user(*parts)}))
    return message["content"]


def test_images_come_as_data_urls_only(tmp_path):
    Image.new("RGB", (1, 1)).save(path := tmp_path / "a.png")
    (part,) = images_in(image_part(data_url()) | {"path": str(path)})
    assert part.keys() == {"type", "image"} and part["image"].size == (3, 2)
    for url, cause in (
        (str(path), "Nothing is fetched"),
        (path.as_uri(), "Nothing is fetched"),
        (f"data:image/png;base64,{path}", "cannot be read"),
        (data_url()[:-40], "cannot be read"),
        (data_url(format="TIFF"), "cannot be read"),
        (data_url((8000, 8000)), "fewer or smaller"),
    ):
        with pytest.raises(ApiError, match=cause):
            images_in(image_part(url))


def test_only_the_templates_variables_can_be_set():
    prompt = "{{ mood }}{{ chat_template }}{{ images }}{{ raise_exception('No.') if fail }}"
    with serving(templated(chatml(prompt=prompt))) as served:
        plain = served.create().usage.prompt_tokens
        moody = served.create(extra_body={"chat_template_kwargs": {"mood": "QQQ"}})
        assert moody.usage.prompt_tokens == plain + 3
        for name in ("chat_template", "images", "messages", "max_length", "tokenizer_kwargs", "x"):
            error = served.refusal(chat_template_kwargs={name: "a"})
            assert error["param"] == f"chat_template_kwargs.{name}"
        assert served.refusal(chat_template_kwargs={"fail": True})["message"].endswith("No.")


def test_the_key_the_name_and_the_size_of_the_body(chat_tokenizer):
    options = {"api_key": "sesame", "served_model_name": "a/b", "max_body_bytes": 500}
    with serving(chat_tokenizer, **options) as served:
        assert served.create(model="a/b").model == served.client.models.retrieve("a/b").id == "a/b"
        assert served.http.get("/health").status_code == 200
        with pytest.raises(openai.NotFoundError, match="has 'a/b'"):
            served.create()
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key="sesam").models.list()
        for header in ("", "sesame", "Basic sesame", "Bearer sesame!", "Bearer é".encode()):
            headers = {"authorization": header}
            assert served.http.post(PATH, json={}, headers=headers).status_code == 401
        headers, body = {"authorization": "Bearer sesame"}, json.dumps({"messages": HELLO * 20})
        for content in (body, iter([body.encode()])):  # with its length, and without
            response = served.http.post(PATH, content=content, headers=headers)
            assert response.status_code == 413 and "500" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "options", [{"api_key": ""}, {"max_n": 0}, {"max_compile_seconds": 0}, {"tool_format": "x"}]
)
def test_bad_arguments(served, options):
    with pytest.raises(ValueError, match=next(iter(options)).rpartition("_")[2]):
        create_app(served.llm, **options)
    with pytest.raises(TypeError, match=cg.LLM.__name__):
        create_app(served.llm.model)
