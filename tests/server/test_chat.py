"""Replies, as the official client reads them."""

import json
import re
from typing import Literal

import lark
import openai
import pydantic
import pytest
import torch
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests import toys
from tests.cases import PATTERN, SCHEMA, judge
from tests.chat.templates import chatml, templated
from tests.server.serving import HELLO, formatted, joined, say, serving

pytestmark = pytest.mark.slow  # a process tries each schema


class Person(pydantic.BaseModel):
    name: str
    mood: Literal["good", "bad"]


def test_health_and_models(served):
    assert served.http.get("/health").json() == {"status": "ok"}
    (model,) = served.client.models.list()
    assert served.client.models.retrieve(model.id).id == served.create().model == model.id


def test_greedy_text_is_that_of_the_llm(served):
    expected = served.llm.generate(HELLO, max_new_tokens=9)
    for limit in ({"max_tokens": 9}, {"max_tokens": None, "max_completion_tokens": 9}):
        reply = ChatCompletion.model_validate(served.post(temperature=0, **limit).json())
        (choice,) = reply.choices
        assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
        assert choice.closed is False and choice.message.tool_calls is None
        prompt = expected.usage.prompt_tokens
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt, 9)
        assert reply.usage.total_tokens == prompt + 9


def test_the_defaults_are_openais(chat_tokenizer):
    model = toys.tiny_model(chat_tokenizer)
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.01, num_beams=2)
    plain = {"temperature": 1.0, "top_k": 0, "num_beams": 1, "max_new_tokens": 30}
    with serving(chat_tokenizer, model, max_new_tokens=30) as served:
        expected = served.llm.generate(HELLO, seed=5, **plain)
        assert served.choice(seed=5, max_tokens=None).message.content == expected.text
        assert expected.text != served.llm.generate(HELLO, seed=5, **plain | {"top_k": 50}).text


@pytest.mark.parametrize(
    "options",
    [{"top_p": 0}, {"temperature": 1e-30}, {"top_k": 1}, {"min_p": 1}],
    ids=str,
)
def test_settings_that_leave_one_token(served, options):
    greedy = served.choice(temperature=0).message.content
    assert served.choice(extra_body=options).message.content == greedy
    assert served.choice().message.content != greedy


def test_seeds_and_choices(served):
    def texts(**options):
        reply = served.create(**options)
        assert [choice.index for choice in reply.choices] == list(range(options.get("n", 1)))
        return [choice.message.content for choice in reply.choices]

    three = texts(n=3, seed=-7)
    assert three == texts(n=3, seed=-7) and len({*three, *texts(n=3, seed=-6)}) == 6
    assert texts(seed=None) != texts(seed=None)
    assert texts(n=2, temperature=0) == 2 * texts(temperature=0)
    chunks = served.chunks(n=3, seed=-7)
    assert [joined(chunks, index=index) for index in range(3)] == three


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties(served, name):
    bias = {"70": 4.0, "71": 3.8}
    plain = served.choice(temperature=0, logit_bias=bias).message.content
    expected = served.llm.generate(
        HELLO, max_new_tokens=40, logit_bias={70: 4.0, 71: 3.8}, **{name: 2.0}
    )
    found = served.choice(temperature=0, logit_bias=bias, extra_body={name: 2}).message.content
    assert found == expected.text != plain


def test_logit_bias_yields_to_the_format(served):
    bias = {str(served.llm.tokenizer.convert_tokens_to_ids("Q")): 100}
    assert served.choice(logit_bias=bias, max_tokens=5).message.content == "QQQQQ"
    judge(SCHEMA, served.choice(logit_bias=bias, response_format=formatted(SCHEMA)).message.content)


def test_logprobs_are_the_models(served):
    options = {
        "logprobs": True,
        "top_logprobs": 3,
        "extra_body": {"structured_outputs": {"json": SCHEMA}},
    }
    choice, chunks = (
        served.choice(temperature=0, **options),
        served.chunks(temperature=0, **options),
    )
    tokens, llm = choice.logprobs.content, served.llm
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content
    ids = llm.generate(HELLO, SCHEMA, max_new_tokens=40).token_ids[:-1]
    prompt = llm.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    scores = llm.model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 :].log_softmax(-1)
    parts = (chunk.choices[0].logprobs for chunk in chunks)
    for found in (tokens, [token for part in parts if part for token in part.content]):
        for token, id, row in zip(found, ids, scores[:-1], strict=True):
            expected = [row[id].item(), *row.topk(3).values.tolist()]
            values = [token.logprob, *(rival.logprob for rival in token.top_logprobs)]
            assert values == pytest.approx(expected, abs=1e-3)
    assert served.choice(logprobs=True).logprobs.content[0].top_logprobs == []
    assert served.choice().logprobs is None


def test_cached_tokens(served):
    chat = [{"role": "system", "content": "QWXZJ" * 20}, *HELLO]
    first, second = (served.create(chat, n=2, max_tokens=3).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0 and first.completion_tokens == 6
    assert 96 <= second.prompt_tokens_details.cached_tokens < second.prompt_tokens


def test_an_output_that_the_budget_closed_says_so_and_is_valid(served, monkeypatch):
    say(monkeypatch, served.llm.tokenizer, '{"name": "' + "Q" * 99)
    options = {"model": "tiny", "messages": HELLO, "response_format": Person, "seed": 0}
    with pytest.raises(openai.LengthFinishReasonError) as caught:
        served.client.chat.completions.parse(max_tokens=28, **options)
    (choice,) = caught.value.completion.choices
    assert Person.model_validate_json(choice.message.content).name.startswith("Q")
    assert (choice.finish_reason, choice.closed) == ("length", True)
    (last,) = served.chunks(response_format=formatted({"type": "object"}))[-1].choices
    assert (last.finish_reason, last.closed) == ("length", True)
    # The reply can be sent back as it is.
    assert served.create([*HELLO, choice.message, *HELLO]).choices


def test_without_a_limit_a_reply_has_the_context(served, monkeypatch):
    monkeypatch.setattr(served.llm.model.config, "max_position_embeddings", 8192)
    monkeypatch.setattr(served.llm.model.generation_config, "max_new_tokens", 5)
    ids = say(monkeypatch, served.llm.tokenizer, numbers := json.dumps([*range(1000, 1140)]))
    choice = served.choice(response_format=formatted({"type": "array"}), max_tokens=None)
    assert (choice.message.content, choice.finish_reason) == (numbers, "stop") and len(ids) > 512
    say(monkeypatch, served.llm.tokenizer, "Q" * 8000)
    reply = served.create(max_tokens=None)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 512)


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"stop": "a", "temperature": 0}])
@pytest.mark.slow
def test_logprobs_off_the_fast_path(served, options):
    def scored(one):
        reply = one.create(logprobs=True, top_logprobs=2, max_tokens=12, **options)
        parts = [part.choices[0].logprobs for part in (reply if "stream" in options else [reply])]
        return [entry for part in parts if part for entry in part.content]

    model = toys.tiny_model(served.llm.tokenizer)
    model.generation_config.no_repeat_ngram_size = 30
    with serving(served.llm.tokenizer, model) as stock:
        found, expected = scored(stock), scored(served)
    assert found and [one.bytes for one in found] == [one.bytes for one in expected]
    assert [one.logprob for one in found] == pytest.approx([e.logprob for e in expected], abs=1e-3)
    assert all(len(one.top_logprobs) == 2 for one in found)


def test_an_output_that_ends_by_itself_is_not_closed(served, monkeypatch):
    say(monkeypatch, served.llm.tokenizer, text := '{"name": "Ann", "age": 31, "tags": []}')
    choice = served.choice(response_format=formatted(SCHEMA), max_tokens=200)
    assert (choice.message.content, choice.finish_reason, choice.closed) == (text, "stop", False)


GRAMMAR = '%import common.INT\n%import common (WORD)\nstart: WORD "=" INT'
FORMATS = [
    ({"response_format": formatted(SCHEMA)}, lambda text: judge(SCHEMA, text)),
    ({"response_format": {"type": "json_object"}}, lambda text: json.loads(text).keys()),
    ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, lambda text: judge(SCHEMA, text)),
    ({"structured_outputs": {"json_object": True}}, lambda text: json.loads(text).keys()),
    ({"structured_outputs": {"regex": PATTERN}}, lambda text: judge(PATTERN, text)),
    ({"structured_outputs": {"choice": ["a.b", "c"]}}, ["a.b", "c"].index),
    ({"structured_outputs": {"grammar": GRAMMAR}}, lark.Lark(GRAMMAR).parse),
    ({"structured_outputs": {"grammar": 'root ::= "x" [0-9]+'}}, lambda t: judge("x[0-9]+", t)),
]


@pytest.mark.parametrize(("body", "check"), FORMATS)
def test_formats(served, body, check):
    choices, chunks = served.create(n=3, extra_body=body).choices, served.chunks(extra_body=body)
    for choice in choices:
        check(choice.message.content)
        assert choice.finish_reason == ("length" if choice.closed else "stop")
    assert joined(chunks) == choices[0].message.content


def test_the_events_of_a_stream(served, monkeypatch):
    ids = say(monkeypatch, served.llm.tokenizer, text := "día \u2028 語🙃 ok", pause=0.005)
    response = served.post(stream=True, stream_options={"include_usage": True}, max_tokens=99)
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done = re.findall(r"data: ([ -~]+)\n\n", response.text)
    first, *middle, last, usage = chunks = list(
        map(ChatCompletionChunk.model_validate_json, events)
    )
    assert done == "[DONE]" and len({chunk.id for chunk in chunks}) == 1
    assert first.choices[0].delta.role == "assistant" and joined(middle) == text
    assert [chunk.choices[0].finish_reason for chunk in (*middle, last)][-2:] == [None, "stop"]
    assert (usage.choices, usage.usage.completion_tokens, last.usage) == ([], len(ids), None)


@pytest.mark.parametrize(
    ("stop", "content"),
    [
        ("END", "\nQ EN 語 "),
        (["D!", "N 語 END!!", " 語"], "\nQ EN"),
        ("\n", ""),
        ("\n\n", "\nQ EN 語 END!! EN"),  # the prompt's last line break does not count
        ("ENJOY", "\nQ EN 語 END!! EN"),
    ],
)
def test_a_stop_string_is_no_part_of_the_content(served, monkeypatch, stop, content):
    say(monkeypatch, served.llm.tokenizer, "\nQ EN 語 END!! EN", pause=0.003)
    choice = served.choice(stop=stop)
    assert (choice.message.content, choice.finish_reason) == (content, "stop")
    chunks = served.chunks(stop=stop)
    assert (joined(chunks), chunks[-1].choices[0].finish_reason) == (content, "stop")


def test_a_stop_string_ends_the_row_and_its_count(served, monkeypatch, passes):
    say(monkeypatch, served.llm.tokenizer, "QWXZ" + "JKUV" * 400, pause=0.003)
    assert served.create(stop="XZ", max_tokens=1500).usage.completion_tokens == 4
    served.create(max_tokens=1)
    assert sum(map(sum, passes)) < 1000


def test_a_format_that_a_stop_string_cuts_does_not_pass_for_valid(served):
    with pytest.raises(openai.LengthFinishReasonError):
        served.client.chat.completions.parse(
            model="tiny", messages=HELLO, response_format=Person, max_tokens=40, stop="mood"
        )


@pytest.fixture(scope="module")
def thinker():
    switch = "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"
    with serving(templated(chatml(prompt=switch))) as one:
        yield one


def test_reasoning(thinker, monkeypatch):
    say(monkeypatch, thinker.llm.tokenizer, "Hm. So <b>.</think>\n\nYes. No", pause=0.003)
    message, chunks = thinker.choice(stop=".").message, thinker.chunks(stop=".")
    assert (message.reasoning_content, message.content) == ("Hm. So <b>.", "Yes")
    assert (joined(chunks, "reasoning_content"), joined(chunks)) == ("Hm. So <b>.", "Yes")


@pytest.mark.extended
def test_reasoning_leaves_room_for_the_answer(thinker, monkeypatch):
    say(monkeypatch, thinker.llm.tokenizer, "Q" * 300)
    for options, length in (({}, 100), ({"reasoning_effort": "minimal"}, 64)):
        message = thinker.choice(
            response_format=formatted(SCHEMA), max_tokens=200, **options
        ).message
        assert message.reasoning_content == "Q" * length
        judge(SCHEMA, message.content)
    assert thinker.choice(max_tokens=20).finish_reason == "length"
    assert thinker.choice(max_tokens=1).finish_reason == "length"


@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_reasoning_can_be_switched_off(thinker, served, off):
    for one in (thinker, served):
        message = one.choice(extra_body=off | {"response_format": formatted(SCHEMA)}).message
        assert not hasattr(message, "reasoning_content")
        judge(SCHEMA, message.content)


@pytest.mark.extended
def test_a_model_on_the_stock_path(chat_tokenizer):
    model = toys.tiny_model(chat_tokenizer)
    model.generation_config.no_repeat_ngram_size = 9
    with serving(chat_tokenizer, model) as served:
        assert served.llm.generate(HELLO, max_new_tokens=1).path == "stock"
        first = served.create(n=3, response_format=formatted(SCHEMA)).choices
        torch.manual_seed(1)
        chunks = served.chunks(n=3, response_format=formatted(SCHEMA))
    for index, choice in enumerate(first):
        judge(SCHEMA, choice.message.content)
        assert joined(chunks, index=index) == choice.message.content
