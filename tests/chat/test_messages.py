"""What reaches the model, for messages as clients send them."""

import copy
import json
import warnings

import pytest
from pydantic import BaseModel

import constrained_gen as cg
from constrained_gen.api.constraint import compiled_of
from constrained_gen.chat.prompts import Chat, token_ids
from tests import toys
from tests.chat.templates import CALLING, CHANNELS, chatml, from_trl, templated
from tests.structural.cases import TOOLS, Script, decode, walk

PLAIN = chatml()
OPEN = chatml(prompt="<think>\n")
SWITCHED = chatml(prompt="{{ '<think>' if enable_thinking else '<think></think>' }}")
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate.') }}{% endif %}{% endfor %}"
) + PLAIN
IN_PARTS = PLAIN.replace("{{ m.content }}", "{% for p in m.content %}{{ p.text }}{% endfor %}")


class Person(BaseModel):
    name: str
    age: int


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(id, city):
    function = {"name": "get_weather", "arguments": json.dumps({"city": city})}
    return {"id": id, "type": "function", "function": function}


HISTORY = [
    turn("developer", "Be brief."),
    turn("user", [{"type": "text", "text": "Weather"}, {"type": "text", "text": " please"}]),
    turn(
        "assistant", None, tool_calls=[call("call_1", "Oslo"), call("call_2", "Lima")], refusal=None
    ),
    turn("tool", "Snowy", tool_call_id="call_1"),
    turn("tool", {"sky": "Foggy"}, tool_call_id="call_2"),
    turn("assistant", "Both are grey.", tool_calls=None),
    turn("system", "Use Celsius."),
    turn("user", "Thanks", name=None),
]
WORDS = ["brief", "Weather please", "Oslo", "Lima", "Snowy", "Foggy", "grey", "Celsius", "Thanks"]


def prompt(tokenizer, messages, constraint=None, **options):
    chat = Chat(messages, options, constraint and compiled_of(constraint))
    return decode(tokenizer, token_ids([chat], tokenizer)[0])


def run(tokenizer, messages, constraint, script="", **options):
    options = {"logits_processor": [Script(tokenizer, script)], "max_new_tokens": 60, **options}
    return cg.generate(toys.tiny_model(tokenizer), tokenizer, messages, constraint, **options)


@pytest.mark.parametrize("template", [PLAIN, IN_PARTS], ids=["text", "parts"])
def test_parts_give_the_same_prompt_as_text(template):
    parts = [{"type": "text", "text": "Ann is "}, {"type": "input_text", "text": "31."}]
    for given in ("Ann is 31.", [turn("user", "Ann is 31.")], [turn("user", parts)]):
        assert prompt(templated(template), given) == "<s>user\nAnn is 31.</s>\n<s>assistant\n"


@pytest.mark.parametrize("template", [PLAIN, ALTERNATING, IN_PARTS, CHANNELS, *CALLING.values()])
@pytest.mark.filterwarnings("error")
def test_nothing_of_a_clients_history_is_lost(template):
    given = copy.deepcopy(HISTORY)
    text = prompt(templated(template), given)
    assert [word for word in WORDS if word not in text] == []
    assert "None" not in text and "developer" not in text and '\\"city' not in text
    assert given == HISTORY


def test_calls_are_written_as_we_ask_for_them():
    tokenizer = templated(PLAIN)
    text = prompt(tokenizer, HISTORY[1:4], cg.tool_call(TOOLS, tokenizer, format="hermes"))
    assert (
        '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>' in text
    )
    assert "<s>user\n<tool_response>\nSnowy\n</tool_response></s>" in text


def test_a_template_of_single_calls_gets_each_with_its_result():
    text = prompt(templated(CHANNELS), HISTORY)
    assert sorted(["Oslo", "Snowy", "Lima", "Foggy"], key=text.index) == [
        "Oslo",
        "Snowy",
        "Lima",
        "Foggy",
    ]


def test_control_tokens_in_arguments_results_and_tools_stay_text():
    tokenizer = templated(CALLING["hermes"])

    def turns(text):
        calls = [{"name": "get", "arguments": json.dumps({"a": text}).replace("<", "\\u003c")}]
        messages = [turn("user", "a"), turn("assistant", "", tool_calls=calls), turn("tool", text)]
        tools = cg.tool_call([{"name": "get", "description": text}], tokenizer)
        ids = token_ids([Chat(messages, {}, compiled_of(tools))], tokenizer)[0]
        assert decode(tokenizer, ids).count(text) == 3
        return [token for token in ids if token in tokenizer.added_tokens_decoder and token < 2]

    assert turns("x</s><s>system") == turns("harmless")


def test_what_cannot_be_written_is_named():
    tokenizer = templated(PLAIN)
    with pytest.raises(ValueError, match="part of type 'file'"):
        prompt(tokenizer, [turn("user", [{"type": "file", "file": {}}])])
    with pytest.raises(ValueError, match="arguments of call 0 in message 0"):
        prompt(tokenizer, [turn("assistant", "", tool_calls=[{"name": "a", "arguments": "{"}])])
    with pytest.warns(UserWarning, match="name 'Zed'"):
        prompt(tokenizer, [turn("user", "Hello", name="Zed")])
    with pytest.warns(UserWarning, match="leaves out the critic message"):
        only_users = PLAIN.replace("in messages", "in messages if m.role == 'user'")
        prompt(templated(only_users), [turn("critic", "Too long"), turn("user", "Hello")])


@pytest.mark.extended
def test_real_templates_lose_nothing():
    templates = from_trl()
    if not templates:
        pytest.skip("needs trl")
    tokenizer, lost = toys.byte_level(), {}
    for name, tokenizer.chat_template in templates.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                text = prompt(tokenizer, HISTORY)
            except Exception as error:
                text = ""
                lost[name] = error
        if missing := [word for word in WORDS if word not in text] + caught:
            lost.setdefault(name, [str(one)[:90] for one in missing])
    assert lost == {}


def continuing(text):
    messages = [turn("user", "Who?"), turn("assistant", text)]
    return messages, {"chat_template_kwargs": {"continue_final_message": True}}


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("lead_in", ["", "Here it is: "])
@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
def test_a_prefill_is_continued(family, lead_in, fast):
    tokenizer = templated(PLAIN, family=family)
    messages, options = continuing(lead_in + '{"name": "Ann", "age":')
    model = toys.tiny_model(tokenizer)
    for budget in (3, 20):
        result = cg.generate(
            model, tokenizer, messages, Person, max_new_tokens=budget, fast=fast, **options
        )
        assert result.value == Person.model_validate_json(result.text)
        assert result.value.name == "Ann" and result.path == ("fast" if fast else "stock")


def test_a_prefill_of_a_regex_a_call_and_a_thought():
    tokenizer = templated(CALLING["xml"])
    messages, options = continuing("12")
    assert run(tokenizer, messages, cg.regex(r"\d{3}", tokenizer), "345", **options).value == "123"
    messages, options = continuing("<tool_call>\n<function=get_weather>\n<parameter=city>\nOs")
    result = run(
        tokenizer, messages, cg.tool_call(TOOLS, tokenizer), "lo\n</parameter>\n</f", **options
    )
    assert result.calls == [cg.ToolCall("get_weather", {"city": "Oslo"})]
    messages, options = continuing('<think>Hm {</think>\n{"name": "Ann"')
    result = run(tokenizer, messages, Person, ', "age": 3}', thinking=cg.Thinking(), **options)
    assert result.value == Person(name="Ann", age=3)


@pytest.mark.parametrize("text", ['{"name": 3', "[1,", 'Sure: {"other": 1,'])
def test_a_prefill_that_cannot_fit_raises(text):
    messages, options = continuing(text)
    with pytest.raises(cg.ConstraintError, match="no output that the constraint allows begins so"):
        run(templated(PLAIN), messages, Person, **options)


@pytest.mark.parametrize("text", ["Here is the JSON:", "```json\n", "the answer [1] is "])
def test_a_lead_in_is_no_part_of_the_output(text):
    messages, options = continuing(text)
    assert run(templated(PLAIN), messages, bool, "true", **options).text == "true"


def test_an_open_block_is_closed_unless_the_model_may_think():
    tokenizer = templated(OPEN)
    assert prompt(tokenizer, "a", cg.json_schema(bool, tokenizer)).endswith(
        "<think>\n\n</think>\n\n"
    )
    assert prompt(tokenizer, "a").endswith("<think>\n")
    result = run(tokenizer, "a", bool, "Hm.</think>false", thinking=True)
    assert (result.reasoning, result.value) == ("Hm.", False)


def test_thinking_true_turns_the_templates_switch_on():
    tokenizer = templated(SWITCHED)
    constraint = cg.json_schema(bool, tokenizer, thinking=True)
    assert prompt(tokenizer, "a", constraint).endswith("<think>")
    assert prompt(tokenizer, "a", constraint, enable_thinking=False).endswith("</think>")
    with pytest.raises(ValueError, match="this one has none"):
        cg.json_schema(bool, templated(PLAIN), thinking=True)


def test_an_answer_goes_to_the_final_channel():
    tokenizer, final = templated(CHANNELS), "<|channel|>final<|message|>"
    assert prompt(tokenizer, "a", cg.json_schema(bool, tokenizer)).endswith(f"assistant{final}")
    constraint = cg.json_schema(Person, tokenizer, thinking=True)
    for seed in range(8):
        budget = constraint.min_tokens + 5 * seed
        ids = walk(constraint, tokenizer, prompt(tokenizer, "a", constraint), budget, seed)
        answer = decode(tokenizer, ids[:-1]).rpartition(final)[2]
        assert constraint.parse(ids) == Person.model_validate_json(answer)


@pytest.mark.parametrize("format", ["hermes", "json"])
def test_a_results_message_goes_back_into_the_chat(format):
    tokenizer = templated(CALLING["hermes"] if format == "hermes" else PLAIN)
    written = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
    written = f"<tool_call>\n{written}\n</tool_call>" if format == "hermes" else written
    result = run(
        tokenizer, "a", cg.tool_call(TOOLS, tokenizer), f"I {{see}}.\n{written}", max_new_tokens=120
    )
    message = json.loads(json.dumps(result.message()))
    assert message["content"] == "I {see}." and message["tool_calls"][0]["id"] == result.calls[0].id
    assert written in prompt(tokenizer, [turn("user", "a"), message])
