"""Speech models through `cg.generate`, against their own `generate`."""

import json
import re

import jsonschema
import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

import constrained_gen as cg

NAME, RATE = "openai/whisper-tiny", 16_000
WORDS = " [A-Za-z ]{4,30}"
SCHEMA = {
    "type": "object",
    "properties": {"said": {"type": "string"}, "tags": {"type": "array", "maxItems": 1}},
    "required": ["said", "tags"],
    "additionalProperties": False,
}


def tone(pitch, seconds=1):
    return np.sin(np.arange(int(RATE * seconds)) * pitch / RATE).astype(np.float32) / 2


CLIPS = [tone(900), tone(5000, 2)]


@pytest.fixture(scope="module")
def processor():
    return AutoProcessor.from_pretrained(NAME)


@pytest.fixture(scope="module")
def real():
    return AutoModelForSpeechSeq2Seq.from_pretrained(NAME)


@pytest.fixture(scope="module")
def whisper():
    """The real vocabulary and generation config, on small random weights."""
    torch.manual_seed(0)
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5}
    sizes |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "max_target_positions": 48}
    heads = {"encoder_attention_heads": 1, "decoder_attention_heads": 1}
    config = transformers.AutoConfig.from_pretrained(NAME, **sizes, **heads)
    model = AutoModelForSpeechSeq2Seq.from_config(config).eval()
    model.generation_config = transformers.GenerationConfig.from_pretrained(NAME)
    return model


def stock(model, processor, clip, **keywords):
    inputs = processor(clip, sampling_rate=RATE, return_tensors="pt")
    ids = model.generate(**inputs, force_unique_generate_call=True, **keywords)[0].tolist()
    return ids[ids.index(model.generation_config.no_timestamps_token_id) + 1 :]


def test_real_whisper_writes_valid_json_and_its_own_free_text(real, processor):
    options = {"max_new_tokens": 24, "language": "en"}
    found, free = cg.generate(
        real, processor, ["", ""], [SCHEMA, None], audio=[CLIPS[0]] * 2, **options
    )
    jsonschema.validate(json.loads(found.text), SCHEMA)
    assert found.path == "stock"
    assert free.token_ids == stock(real, processor, CLIPS[0], **options)


@pytest.mark.parametrize(
    "keywords",
    [{}, {"language": "fr", "task": "translate"}, {"language": ["de", "en"]}, {"num_beams": 2}],
)
def test_whisper_keywords_pass_through(whisper, processor, keywords):
    constraint = cg.regex(WORDS, processor)
    results = cg.generate(
        whisper, processor, ["", ""], constraint, audio=CLIPS, max_new_tokens=8, **keywords
    )
    for index, (result, clip) in enumerate(zip(results, CLIPS, strict=True)):
        own = {k: v[index] if isinstance(v, list) else v for k, v in keywords.items()}
        assert re.fullmatch(WORDS, result.text)
        assert result.token_ids == stock(
            whisper, processor, clip, **constraint.generate_kwargs(8), **own
        )


def test_each_prompt_text_is_its_own_context(whisper, processor):
    constraint, texts = cg.regex(WORDS, processor), ["Ann Lee", "Bob Ray", "Ann Lee"]
    results = cg.generate(
        whisper, processor, texts, constraint, audio=[CLIPS[0]] * 3, max_new_tokens=8
    )
    for result, text in zip(results, texts, strict=True):
        context = processor.get_prompt_ids(text, return_tensors="pt")
        keywords = constraint.generate_kwargs(8) | {"prompt_ids": context}
        assert result.token_ids == stock(whisper, processor, CLIPS[0], **keywords)
    assert results[0].token_ids != results[1].token_ids


def test_every_way_in_gives_the_same(whisper, processor):
    constraint, clip, budget = cg.regex(WORDS, processor), CLIPS[0], {"max_new_tokens": 8}
    expected = cg.generate(whisper, processor, "", constraint, audio=clip, **budget).text
    for form in (torch.tensor(clip), clip.tolist(), {"array": clip, "sampling_rate": RATE}):
        assert (
            cg.generate(whisper, processor, "", constraint, audio=form, **budget).text == expected
        )
    chat = [{"role": "user", "content": [{"type": "audio", "audio": clip}]}]
    *partial, last = cg.stream(whisper, processor, chat, constraint, **budget)
    assert last.text == expected and len(partial) > 1
    assert all(expected.startswith(one.text) for one in partial)
    with cg.LLM(whisper, processor) as llm:
        assert llm.generate(chat, constraint, **budget).text == expected


@pytest.mark.parametrize("keywords", [{"do_sample": True}, {"temperature": 0.9}])
def test_sampling(whisper, processor, keywords):
    def texts(seed):
        options = {"audio": CLIPS[0], "max_new_tokens": 6, "num_return_sequences": 3, "seed": seed}
        found = cg.generate(
            whisper, processor, "", cg.regex(WORDS, processor), **options, **keywords
        )
        return [one.text for one in found]

    first = texts(1)
    assert len(set(first)) == 3 and all(re.fullmatch(WORDS, text) for text in first)
    assert first == texts(1)


@pytest.mark.parametrize("budget", [{}, {"max_new_tokens": 500}])
@pytest.mark.parametrize("text", ["", "some words said before"])
@pytest.mark.slow
def test_the_budget_stays_inside_the_table_of_positions(whisper, processor, text, budget):
    constraint = cg.regex("(.{2} ){1,999}END", processor)
    with cg.LLM(whisper, processor) as llm:
        for result in (
            cg.generate(whisper, processor, text, constraint, audio=CLIPS[0], **budget),
            llm.generate(text, constraint, audio=CLIPS[0], **budget),
        ):
            assert re.fullmatch("(.{2} )+END", result.text)
            assert result.usage.prompt_tokens + len(result.token_ids) <= 48


def test_a_constraint_lifts_suppression_but_for_timestamps(whisper, processor):
    quote, stamp = processor.tokenizer.convert_tokens_to_ids(['"', "<|1.00|>"])
    options = {"sequence_bias": [[[quote], 100.0], [[stamp], 200.0]], "max_new_tokens": 3}
    options |= {"audio": CLIPS[0]}
    anything = cg.regex(".*", processor)
    assert cg.generate(whisper, processor, "", anything, **options).text == '""'
    kept = cg.generate(whisper, processor, "", anything, suppress_tokens=[quote, stamp], **options)
    assert not {quote, stamp} & {*kept.token_ids}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"audio": tone(900, 30.5)}, "30.50 seconds"),
        ({"audio": None}, "one clip per prompt, got 0"),
        ({"audio": CLIPS}, "one clip per prompt, got 2"),
        ({"audio": np.zeros((2, 99))}, "one channel"),
        ({"audio": np.zeros(99, np.int16)}, "float samples"),
        ({"audio": np.full(99, np.nan)}, "NaN"),
        ({"audio": {"array": CLIPS[0], "sampling_rate": 8000}}, "sampling_rate is 8000"),
        ({"return_timestamps": True}, "return_timestamps"),
        ({"return_token_timestamps": True}, "return_token_timestamps"),
        ({"no_speech_threshold": 0.0}, "no_speech_threshold"),
        ({"temperature": (0.0, 0.2)}, "temperature"),
        ({"do_sample": True, "num_beams": 2}, "num_beams"),
        ({"langauge": "en"}, "langauge"),
    ],
)
def test_refusals(whisper, processor, keywords, message):
    with pytest.raises(ValueError, match=message):
        cg.generate(whisper, processor, "", SCHEMA, **{"audio": CLIPS[0]} | keywords)


def test_a_tokenizer_and_rank_are_refused(whisper, processor):
    with pytest.raises(TypeError, match="AutoProcessor"):
        cg.generate(whisper, processor.tokenizer, "", SCHEMA, audio=CLIPS[0])
    with pytest.raises(TypeError, match="input_features"):
        cg.rank(whisper, processor, "a", ["yes", "no"])


def test_a_speech_model_that_reads_the_waveform(tokenizer):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": len(tokenizer)}
    layers = {"encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 1}
    config = transformers.MoonshineConfig(
        **sizes, **layers, eos_token_id=1, decoder_start_token_id=0
    )
    model = AutoModelForSpeechSeq2Seq.from_config(config).eval()
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    constraint = cg.regex("[a-z]{5}", tokenizer)
    results = cg.generate(model, processor, ["", ""], constraint, audio=CLIPS)
    assert [bool(re.fullmatch("[a-z]{5}", one.text)) for one in results] == [True, True]
    with pytest.raises(ValueError, match="no text"):
        cg.generate(model, processor, "Transcribe.", constraint, audio=CLIPS[0])


def test_a_transcript_has_logprobs(whisper, processor):
    options = {"max_new_tokens": 24, "audio": CLIPS, "logprobs": True}
    for result in cg.generate(whisper, processor, ["", ""], SCHEMA, **options):
        assert len(result.logprobs) == len(result.token_ids) and max(result.logprobs) < 0
        assert 0 <= result.fields["/said"].confidence < 1
    with pytest.raises(ValueError, match="logprobs or num_beams"):
        cg.generate(whisper, processor, ["", ""], SCHEMA, num_beams=2, **options)
