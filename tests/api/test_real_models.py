"""An encoder-decoder and a vision model, with their real weights."""

import pytest
import torch
from PIL import Image
from transformers import (
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoProcessor,
    AutoTokenizer,
)

import constrained_gen as cg
from tests import cases
from tests.cases import judge

T5, VLM = "google/flan-t5-small", "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = ["When did the Second World War end?", "Name a year."]
YEAR = r"(in )?[12][0-9]{3}( [a-z]{1,9})?"
COLOUR = {"enum": ["red", "blue", "green"]}
ASK = "What colour is the image?"


@pytest.fixture(scope="module")
def t5():
    return AutoModelForSeq2SeqLM.from_pretrained(T5), AutoTokenizer.from_pretrained(T5)


@pytest.fixture(scope="module")
def vlm():
    processor = AutoProcessor.from_pretrained(VLM)
    processor.image_processor.do_image_splitting = False
    model = AutoModelForImageTextToText.from_pretrained(VLM, dtype=torch.float32)
    return model, processor


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"num_beams": 2, "num_return_sequences": 2}], ids=str
)
def test_flan_t5(t5, options):
    model, tokenizer = t5
    torch.manual_seed(0)
    constraint = cg.regex(YEAR, tokenizer, model=model)
    budget = constraint.min_tokens + 2
    inputs = tokenizer(QUESTIONS, return_tensors="pt", padding=True)
    for hooks in (
        constraint.generate_kwargs(budget),
        {"logits_processor": [constraint.logits_processor()], "max_new_tokens": 24},
        {"prefix_allowed_tokens_fn": constraint.prefix_allowed_tokens_fn(), "max_new_tokens": 24},
    ):
        for row in model.generate(**inputs, **hooks, **options).tolist():
            judge(YEAR, cases.text_of(tokenizer, row[1:]))
    for entry in cg.generate(
        model, tokenizer, QUESTIONS, constraint, max_new_tokens=budget, **options
    ):
        for result in entry if isinstance(entry, list) else [entry]:
            judge(YEAR, result.value)


def test_flan_t5_with_a_decoder_prompt(t5):
    start = torch.tensor([[0, *t5[1].encode("It was", add_special_tokens=False)]])
    result = cg.generate(*t5, QUESTIONS[0], cg.regex(YEAR, t5[1]), decoder_input_ids=start)
    judge(YEAR, result.value)


def chat(colour, question=ASK):
    image = {"type": "image", "image": Image.new("RGB", (64, 64), colour)}
    return [{"role": "user", "content": [image, {"type": "text", "text": question}]}]


def test_smolvlm_in_stock_generate(vlm):
    model, processor = vlm
    inputs = processor.apply_chat_template(
        chat("red"),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    constraint = cg.json_schema(COLOUR, processor, model=model)
    row = model.generate(**inputs, **constraint.generate_kwargs(8))[
        0, inputs["input_ids"].shape[1] :
    ]
    judge(COLOUR, processor.decode(row, skip_special_tokens=True))
    assert constraint.parse(row) == "red"


@pytest.mark.extended
def test_smolvlm_in_our_generate_sees_each_image(vlm):
    prompts = [chat("blue"), f"Look at it closely. {ASK}"]
    images = [None, Image.new("RGB", (64, 64), "red")]
    results = cg.generate(*vlm, prompts, COLOUR, images=images, max_new_tokens=8)
    assert [result.value for result in results] == ["blue", "red"]
    assert [result.path_reason for result in results] == [None, None]


@pytest.mark.extended
def test_smolvlm_ranks_by_the_image(vlm):
    model, processor = vlm
    question, options = "What is the colour of this image? Answer with one word.", ["Red.", "Blue."]
    blue = Image.new("RGB", (64, 64), "blue")
    rankings = cg.rank(*vlm, [chat("red", question), question], options, images=[None, blue])
    assert [ranking[0][0] for ranking in rankings] == options

    @torch.no_grad()
    def score(option):
        reply = {"role": "assistant", "content": [{"type": "text", "text": option}]}
        wanted = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([*chat("red", question), reply], **wanted)
        # The word, its full stop and the end of the turn, which a line break follows.
        ids, logits = inputs["input_ids"][0, -4:-1], model(**inputs).logits[0, -5:-2]
        return logits.log_softmax(-1)[range(3), ids].sum()

    expected = torch.stack([score(option) for option in options]).softmax(0)[0].item()
    assert rankings[0][0][1] == pytest.approx(expected, abs=1e-3)


def test_images_need_a_processor(model, tokenizer):
    with pytest.raises(TypeError, match="AutoProcessor"):
        cg.generate(model, tokenizer, chat("red"), COLOUR)
    with pytest.raises(ValueError, match="1 entries for 2 prompts"):
        cg.generate(model, tokenizer, ["a", "b"], COLOUR, images=[None])
