"""`cg.rank` against one plain forward pass per option."""

import enum
import math

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import constrained_gen as cg
from constrained_gen.hf import scoring as ranking
from tests import toys
from tests.simulated_devices import SIM1, with_simulated_devices

OPTIONS = ["no", "yes", "yes no", "yes no maybe, the year", "", "日本語", "20"]
PROMPT = "the year 2024 and 1999; café naïve (a+b)*c\n"
CLOSED = "<think></think>"
TURNS = "{% for m in messages %}<s>{{ m.role }}:GAP{{ m.content }}</s>{% endfor %}"


def template(gap="\n", opening="\n"):
    start = "{% if add_generation_prompt %}<s>assistant:{{ OPENING }}{% endif %}"
    return TURNS.replace("GAP", "{{ " + repr(gap) + " }}") + start.replace("OPENING", repr(opening))


def encode(tokenizer, text, **options):
    return tokenizer(text, add_special_tokens=False, **options)["input_ids"]


@torch.no_grad()
def naive(model, prompt, row, eos, start=None):
    """The log-probability of `row` and an end."""
    if start is None:
        logits = model(torch.tensor([prompt + row]), use_cache=False).logits
    else:
        decoded = torch.tensor([start + row])
        logits = model(input_ids=torch.tensor([prompt]), decoder_input_ids=decoded).logits
    table = logits[0, -len(row) - 1 :].double().log_softmax(-1)
    return sum(table[i, t].item() for i, t in enumerate(row)) + table[-1, eos].logsumexp(0).item()


def assert_ranks(found, scores, tolerance=2e-3):
    """Logarithms are compared, so that unlikely options count as much as the best."""
    expected = torch.tensor(list(scores.values()), dtype=torch.float64).log_softmax(0).tolist()
    logs = {option: math.log(share) for option, share in found}
    assert logs == pytest.approx(dict(zip(scores, expected, strict=True)), abs=tolerance)
    shares = [share for _, share in found]
    assert len(found) == len(scores) and shares == sorted(shares, reverse=True)
    assert sum(shares) == pytest.approx(1)


def check(model, tokenizer, prompt=PROMPT, context=PROMPT, gap="", options=OPTIONS, eos=(1,), **kw):
    ids = encode(tokenizer, context)
    rows = {option: encode(tokenizer, option and gap + option) for option in options}
    scores = {option: naive(model, ids, row, list(eos)) for option, row in rows.items()}
    assert_ranks(cg.rank(model, tokenizer, prompt, options, **kw), scores)


def passes(model):
    """The list to which each forward pass adds the shape of its logits."""
    shapes = []
    model.register_forward_hook(lambda _, args, output: shapes.append(output.logits.shape))
    return shapes


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = SMALL | {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16}
# The settings of each, and whether it is read only once.
FAMILIES = {
    "llama": (LLAMA, True),
    "gpt2": (SMALL, True),
    "opt": (SMALL | {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.3}, True),
    "bloom": (SMALL, True),
    "mistral": (LLAMA | {"sliding_window": 4}, True),
    "gemma2": (LLAMA | {"sliding_window": 4}, True),
    "mamba": ({"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}, False),
    "lfm2": (LLAMA | {"layer_types": ["conv", "full_attention"]}, False),
    "recurrent_gemma": (LLAMA | {"num_hidden_layers": 3, "lru_width": 32}, False),
}


def tiny(family, tokenizer, kind=AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "pad_token_id": 0}
    ids |= {"eos_token_id": tokenizer.eos_token_id, "initializer_range": 0.3}
    return kind.from_config(AutoConfig.for_model(family, **ids | settings)).eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_kind_of_cache(tokenizer, family, monkeypatch):
    monkeypatch.setattr(ranking, "PASS_TOKENS", 3 * len(encode(tokenizer, PROMPT)))
    settings, once = FAMILIES[family]
    model = tiny(family, tokenizer, **settings)
    check(model, tokenizer)
    lengths = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: lengths.append(args[0].shape[1])
    )
    cg.rank(model, tokenizer, PROMPT, OPTIONS)
    whole = [length for length in lengths if length >= len(encode(tokenizer, PROMPT))]
    assert whole and (len(whole) == 1) == once
    check(model, tokenizer)  # the hook sends it to transformers' own caches


@pytest.mark.parametrize(
    ("chat", "context", "gap"),
    [
        (template(), "<s>user:\nyes</s><s>assistant:\n", ""),
        (template(" ", ""), "<s>user: yes</s><s>assistant:", " "),
        (template(" ", " "), "<s>user: yes</s><s>assistant:", " "),
        (template("", "<think>\n"), "<s>user:yes</s><s>assistant:<think>\n\n</think>\n\n", ""),
        (template(CLOSED, ""), f"<s>user:{CLOSED}yes</s><s>assistant:{CLOSED}", ""),
    ],
    ids=["line", "space in the reply", "space in the prompt", "open block", "empty block"],
)
def test_options_stand_where_the_template_puts_a_reply(model, chat, context, gap):
    tokenizer = toys.byte_level()
    tokenizer.chat_template = chat
    check(model, tokenizer, "yes", context, gap)
    check(model, tokenizer, [{"role": "user", "content": "yes"}], context, gap)


def test_a_base_model_may_write_a_space_first(model, tokenizer):
    def score(*texts):
        logs = [naive(model, encode(tokenizer, "age:"), encode(tokenizer, t), [1]) for t in texts]
        return torch.tensor(logs).logsumexp(0).item()

    scores = {"yes": score("yes", " yes"), "no": score("no"), " no": score(" no"), "": score("")}
    assert_ranks(cg.rank(model, tokenizer, "age:", list(scores)), scores)
    check(model, tokenizer, "age: ", "age:", " ")


@pytest.mark.parametrize(
    ("prompt", "context", "no", "letters"),
    [("a\n", "a\n", ["no"], ["a", "b"]), ("a ", "a", ["▁no"], ["▁a", "b"])],
)
def test_sentencepiece_adds_no_space_of_its_own(prompt, context, no, letters):
    tokenizer = toys.sentencepiece()
    model, ids = toys.tiny_model(tokenizer), encode(tokenizer, context)
    rows = {"no": no, "ab": letters}
    scores = {
        o: naive(model, ids, tokenizer.convert_tokens_to_ids(r), [2]) for o, r in rows.items()
    }
    assert_ranks(cg.rank(model, tokenizer, prompt, list(rows)), scores)


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_every_family_of_tokenizer(family):
    tokenizer = toys.FAMILIES[family]()
    found = cg.rank(toys.tiny_model(tokenizer), tokenizer, "a", ["yes", "a", "a b", "ab"])
    assert len({share for _, share in found}) == 4
    assert sum(share for _, share in found) == pytest.approx(1)


def test_any_eos_ends_an_option(tokenizer):
    model = toys.tiny_model(tokenizer)
    model.generation_config.eos_token_id = [0, 1, 9999]
    check(model, tokenizer, eos=[0, 1])
    check(model, tokenizer, eos=[0], eos_token_id=0)


def test_text_like_a_special_token_stays_text(model):
    tokenizer = toys.byte_level()
    options = ["</s>", "yes</s>", "yes"]
    found = cg.rank(model, tokenizer, PROMPT, options)
    assert tokenizer.backend_tokenizer.encode("</s>").ids == [1]
    rows = {option: encode(tokenizer, option, split_special_tokens=True) for option in options}
    assert not any(1 in row for row in rows.values())
    ids = encode(tokenizer, PROMPT)
    assert_ranks(found, {option: naive(model, ids, row, [1]) for option, row in rows.items()})


def test_heads_of_another_width(model, tokenizer):
    check(toys.tiny_model(tokenizer, width=len(tokenizer) + 50), tokenizer)
    wider = toys.byte_level()
    wider.add_tokens(["qz"])
    ids = encode(tokenizer, PROMPT)
    scores = {o: naive(model, ids, encode(tokenizer, o), [1]) for o in ("qz", "no")}
    assert_ranks(cg.rank(model, wider, PROMPT, list(scores)), scores)
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        cg.rank(model, wider, "qz", ["no"])


def test_a_list_of_prompts(model, tokenizer):
    prompts = [PROMPT, "yes", "no "]
    expected = [cg.rank(model, tokenizer, prompt, OPTIONS) for prompt in prompts]
    found = cg.rank(model, tokenizer, prompts, iter(OPTIONS))
    assert list(map(dict, found)) == [pytest.approx(dict(one), rel=1e-3) for one in expected]
    assert cg.rank(model, tokenizer, [], OPTIONS) == []


def test_duplicates_count_once(model, tokenizer):
    answer = enum.Enum("Answer", {"YES": "yes"}, type=str)
    found = cg.rank(model, tokenizer, PROMPT, ["yes", "no", answer.YES, "no"])
    assert found == cg.rank(model, tokenizer, PROMPT, ["yes", "no"])
    assert cg.rank(model, tokenizer, PROMPT, [""]) == [("", 1.0)]


@pytest.mark.parametrize("prompt", ["a\n", PROMPT * 20], ids=["logits", "cache"])
def test_a_thousand_options_in_bounded_memory(tokenizer, prompt, monkeypatch):
    monkeypatch.setattr(ranking, "PASS_BYTES", 2**21)
    model = toys.tiny_model(tokenizer)
    shapes = passes(model)
    options = [f"item {number}" for number in range(1000)]
    found = dict(cg.rank(model, tokenizer, prompt, options))
    ids = encode(tokenizer, prompt)
    assert shapes[0][:2] == (1, 1) and len(shapes) < 200
    for rows, length, width in shapes:
        keys_and_values = 2 * model.config.hidden_size * (len(ids) + length)
        assert 4 * rows * (length * width + keys_and_values) <= 2**21
    assert len(found) == 1000 and sum(found.values()) == pytest.approx(1)
    some = options[::111]
    scores = [naive(model, ids, encode(tokenizer, option), [1]) for option in some]
    ratios = [math.log(found[option] / found[some[0]]) for option in some]
    assert ratios == pytest.approx([score - scores[0] for score in scores], abs=2e-3)


def test_a_batch_that_runs_out_of_memory_is_halved(tokenizer):
    model, most = toys.tiny_model(tokenizer), 2

    def limit(_, args):
        if len(args[0]) > most or (most == 1 and args[0].shape[1] == 1):
            raise torch.cuda.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(limit)
    check(model, tokenizer)
    most = 1
    with pytest.raises(torch.cuda.OutOfMemoryError):
        cg.rank(model, tokenizer, PROMPT, ["a", "b"])


def test_a_prompt_past_a_rotary_context_gets_a_warning(tokenizer):
    model = tiny("llama", tokenizer, **SMALL, max_position_embeddings=8)
    with pytest.warns(UserWarning, match="context of 8 tokens") as caught:
        cg.rank(model, tokenizer, "qqqqqq\n", ["qq", "q"])
    assert caught[0].filename == __file__


def test_the_table_of_positions_is_used_to_its_end(tokenizer):
    model = tiny("gpt2", tokenizer, **SMALL, n_positions=8)
    check(model, tokenizer, "qqqq\n", "qqqq\n", options=["qqq", "q"])
    with pytest.raises(ValueError, match="4 tokens, and the model has positions for 3"):
        cg.rank(model, tokenizer, "qqqq\n", ["qqqq"])
    with pytest.raises(ValueError, match="the model takes 8"):
        cg.rank(model, tokenizer, "q" * 9, ["q"])


def test_a_decoder_with_a_forced_first_token(tokenizer):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.3}
    model = tiny("bart", tokenizer, AutoModelForSeq2SeqLM, **sizes, max_position_embeddings=7)
    model.generation_config.update(decoder_start_token_id=1, forced_bos_token_id=0)
    ids = encode(tokenizer, "yes")
    scores = {o: naive(model, ids, encode(tokenizer, o), [1], [1, 0]) for o in ("qqqq", "no", "")}
    assert_ranks(cg.rank(model, tokenizer, "yes", list(scores)), scores)
    with pytest.raises(ValueError, match="positions for 4"):
        cg.rank(model, tokenizer, "yes", ["qqqqq"])


def test_flan_t5():
    tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
    model = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    prompt, options = "Is this positive or negative? I loved it.", ["negative", "positive", "so so"]
    ids = tokenizer(prompt)["input_ids"]
    found = cg.rank(model, tokenizer, prompt, options)
    assert_ranks(found, {o: naive(model, ids, encode(tokenizer, o), [1], [0]) for o in options})
    assert found[0][0] == "positive"
    with pytest.raises(cg.ConstraintError, match=r"spell the option '\{\}'"):
        cg.rank(model, tokenizer, prompt, ["{}"])


def test_an_option_that_only_starts_well_loses(smol, smol_tokenizer):
    chat = [{"role": "user", "content": "What is the capital of Norway?"}]
    options = ["Oslo", "The Hague", "Paris"]
    context = smol_tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    check(smol, smol_tokenizer, chat, context, options=options, eos=[2])
    assert cg.rank(smol, smol_tokenizer, chat, options)[0][0] == "Oslo"
    choice = cg.choice(options, smol_tokenizer)
    assert cg.generate(smol, smol_tokenizer, chat, choice).value == "The Hague"


@pytest.mark.extended
@with_simulated_devices
def test_a_model_on_another_device():
    tokenizer = toys.byte_level()
    expected = dict(cg.rank(toys.tiny_model(tokenizer), tokenizer, PROMPT, OPTIONS))
    found = cg.rank(toys.tiny_model(tokenizer).to(SIM1), tokenizer, PROMPT, OPTIONS)
    assert dict(found) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ("a", "yes", TypeError, "list of strings"),
        ("a", None, TypeError, "list of strings"),
        ("a", [], ValueError, "at least one"),
        (["a", "b"], [["x"], ["y"]], TypeError, "share one list"),
        ("a", ["\ud800"], ValueError, "surrogate"),
        (["a", ""], ["x"], ValueError, "Prompt 1 is empty"),
        ([{"role": "user", "content": "a"}], ["x"], ValueError, "no chat template"),
        ([{"role": "user", "content": [{"type": "image"}]}], ["x"], TypeError, "AutoProcessor"),
    ],
)
def test_bad_input(model, tokenizer, prompt, options, error, message):
    with pytest.raises(error, match=message):
        cg.rank(model, tokenizer, prompt, options)


def test_bad_models(tokenizer):
    with pytest.raises(TypeError, match="can generate"):
        cg.rank(transformers.LlamaConfig(), tokenizer, "a", ["x"])
    model = toys.tiny_model(tokenizer)
    model.lm_head.weight.data.fill_(math.nan)
    with pytest.raises(cg.ConstraintError, match="NaN"):
        cg.rank(model, tokenizer, "a", ["x", "y"])


def test_chat_template_kwargs_reach_the_template():
    tokenizer = toys.byte_level()
    model = toys.tiny_model(tokenizer)
    tokenizer.chat_template = "{{ mood }}{{ messages[0].content }}"
    given = cg.rank(model, tokenizer, "b", ["x", "y"], chat_template_kwargs={"mood": "a"})
    assert given == cg.rank(model, tokenizer, "ab", ["x", "y"])
    assert given != cg.rank(model, tokenizer, "b", ["x", "y"])


def test_images_without_prompts_are_refused(model, tokenizer):
    with pytest.raises(ValueError, match="2 entries for 0 prompts"):
        cg.rank(model, tokenizer, [], ["yes", "no"], images=["a.png", "b.png"])
