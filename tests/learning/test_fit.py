"""`fit` and `evaluate`, and a profile wherever `extract` runs."""

import asyncio
import copy
import csv
import json
import re
from pathlib import Path

import pytest
import torch

import constrained_gen as cg
from constrained_gen.api.result import Field
from constrained_gen.cli.main import main
from constrained_gen.engine.engine import Engine
from constrained_gen.engine.events import Event
from constrained_gen.models.pretrained import weights_fingerprint
from constrained_gen.tasks import learning
from constrained_gen.tasks.call import Call
from constrained_gen.tasks.learning import extraction, fit
from tests import toys
from tests.chat import templates
from tests.learning.results import result_of

TEXT = {"type": "string", "maxLength": 4}
SCHEMA = {"type": "object", "properties": {"a": TEXT, "b": TEXT}, "required": ["a"]}
KINDS = ["aaa", "bbb", "ccc", "ddd"]
STORED = Path(__file__).with_name("profile_1.json")


def labels(count):
    return [(f"{KINDS[at % 4]} {at}", {"a": KINDS[at % 4]}) for at in range(count)]


@pytest.fixture(scope="module")
def llm():
    tokenizer = toys.byte_level()
    tokenizer.chat_template = templates.chatml()
    model = toys.tiny_model(tokenizer)
    model.config.max_position_embeddings = 4096
    with cg.LLM(model, tokenizer) as llm:
        yield llm


@pytest.fixture
def simulated(monkeypatch):
    """Puts a function of a text and its examples in the model's place, and records its calls."""
    calls = []

    def install(answer):
        def start(engine, texts, schema, instructions, examples, options, selection):
            results = {}
            for at, shown in enumerate(selection.for_texts(texts)):
                calls.append((texts[at], [examples[one] for one in shown]))
                results[at] = answer(*calls[-1])
            return Call((one for one in [Event(results)]), len(texts), 1, False)

        for module in (fit, extraction):
            monkeypatch.setattr(module, "start_extraction", start)
        return calls

    return install


def answering(value, confidence=0.9):
    return result_of({"a": value}, SCHEMA, a=confidence)


@pytest.mark.parametrize(
    ("strategy", "answer"),
    [
        ("none", lambda text, shown: answering(text[:3])),
        ("none", lambda text, shown: answering("x" if shown else text[:3])),
        ("fixed", lambda text, shown: answering(text[:3] if shown else "x")),
        ("similar", lambda text, shown: answering(shown[-1][1]["a"] if shown else "x")),
    ],
)
def test_it_chooses_the_cheapest_of_the_best(llm, simulated, capsys, strategy, answer):
    calls = simulated(answer)
    profile = llm.fit(labels(24), SCHEMA)
    assert (profile.strategy, profile.f1[strategy]) == (strategy, 1)
    assert len(profile.examples) == {"none": 0, "fixed": 16, "similar": 24}[strategy]
    assert all(text not in dict(shown) for text, shown in calls)
    printed = capsys.readouterr()
    assert "24/24" in printed.err and re.search(r"1\.00 +chosen, \+", printed.out)
    assert ("of your texts" in printed.out) == (strategy != "none")
    (result,) = llm.extract(["bbb new"], SCHEMA, profile=profile)
    assert result.value == {"a": "bbb"} and result.fields["/a"].review is None


def test_held_out_labels_serve_nothing_else(llm, simulated):
    calls = simulated(lambda text, shown: answering(shown[-1][1]["a"] if shown else "x"))
    profile = llm.fit(labels(150), SCHEMA, max_error=0.05, verbose=False)
    held_out = {text for text, _ in calls[150:]}
    assert (profile.labels, profile.held_out, len(held_out)) == (150, 100, 100)
    assert not held_out & {one[0] for _, shown in calls for one in shown}
    assert not held_out & {one.text for one in profile.examples}
    assert profile == llm.fit(labels(150)[::-1], SCHEMA, max_error=0.05, verbose=False)


def test_repeated_texts_do_not_weaken_the_promise(llm, simulated):
    simulated(lambda text, _: answering(text[:3]))
    common = [("see attached", {"a": "x"})] * 40
    for labelled in (labels(160) + common, labels(30) * 5):
        assert llm.fit(labelled, SCHEMA, max_error=0.05, verbose=False).threshold is None


def test_doubtful_and_missed_values_are_flagged(llm, simulated):
    """The model is wrong on one kind of text, and doubts it there. It always misses `b`."""
    simulated(lambda text, _: answering("x", 0.3) if "ddd" in text else answering(text[:3]))
    labelled = [(t, v | {"b": "b"} if at % 3 else v) for at, (t, v) in enumerate(labels(150))]
    profile = llm.fit(labelled, SCHEMA, max_error=0.05, verbose=False)
    sure, doubtful = llm.extract(["aaa new", "ddd new"], SCHEMA, profile=profile)
    assert [one.fields["/a"].review for one in (sure, doubtful)] == [False, True]
    assert sure.fields["/a"].confidence > 0.9 and doubtful.fields["/a"].confidence < 0.2
    assert sure.fields["/b"].review and sure.fields["/b"].confidence == pytest.approx(
        1 / 3, abs=0.2
    )
    report = llm.evaluate(labelled, SCHEMA, profile=profile)
    assert report.error_rate == 0 and report.accepted == pytest.approx(3 / 8, abs=0.01)


def test_too_few_labels_flag_everything_and_say_how_many_more(llm, simulated):
    simulated(lambda text, _: answering(text[:3]))
    profile = llm.fit(labels(30), SCHEMA, max_error=0.05, verbose=False)
    assert profile.labels_needed == 35 and "35 more labels" in str(profile)
    assert all(
        one.review for one in llm.extract(["aaa"], SCHEMA, profile=profile)[0].fields.values()
    )
    assert llm.fit(labels(65), SCHEMA, max_error=0.05, verbose=False).accepted > 0


def test_more_labels_are_not_asked_for_where_they_cannot_help(llm, simulated):
    simulated(lambda text, _: answering("x"))
    profile = llm.fit(labels(90), SCHEMA, max_error=0.05, verbose=False)
    assert (profile.threshold, profile.labels_needed) == (None, None)


@pytest.mark.parametrize(
    ("count", "more", "message"),
    [
        (19, {}, "Label 1 more"),
        (20, {"max_error": 5}, "such as 0.05"),
        (20, {"examples": []}, "no examples"),
        (20, {"logits_processor": [min]}, "cannot hold logits_processor"),
    ],
)
def test_what_fit_refuses(llm, count, more, message):
    with pytest.raises((ValueError, TypeError), match=message):
        llm.fit(labels(count), SCHEMA, **more)


def test_the_extra_is_named(llm, monkeypatch):
    monkeypatch.setattr(learning, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"\[fit\]"):
        llm.evaluate(labels(1), SCHEMA)


@pytest.fixture(scope="module")
def profile(llm):
    """Of the first format, for this model."""
    return cg.Profile.load(STORED).model_copy(update={"weights": weights_fingerprint(llm.model)})


def test_a_stored_profile_keeps_its_meaning(llm, simulated, profile, tmp_path):
    calls = simulated(lambda text, _: answering("x", 0.3) if "ddd" in text else answering("aaa"))
    sure, doubtful = llm.extract(["aaa new", "ddd new"], SCHEMA, profile=profile)
    assert sure.fields["/a"] == Field(pytest.approx(0.97, abs=1e-3), review=False)
    assert doubtful.fields["/a"].review and calls[1][1][-1][1] == {"a": "ddd"}
    profile.save(tmp_path / "p.json")
    assert cg.Profile.load(tmp_path / "p.json") == profile
    assert "holds labelled texts" in json.loads((tmp_path / "p.json").read_bytes())["notice"]
    assert "aaa" not in repr(profile)


def test_the_fingerprint_of_weights_is_stable():
    layer = torch.nn.Linear(30, 40, bias=False)
    layer.weight.data = (torch.arange(1200.0).reshape(40, 30) - 600) / 700
    assert weights_fingerprint(layer)[:16] == "a40a02cad162435d"
    assert weights_fingerprint(layer.bfloat16().half())[:16] == "a40a02cad162435d"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "no profile, or is damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade"),
        (lambda text: text.replace('"most_fields"', '"most"'), "damaged at most_fields"),
    ],
)
def test_a_file_that_is_no_profile(tmp_path, change, message):
    (tmp_path / "p.json").write_text(change(STORED.read_text()))
    with pytest.raises(ValueError, match=message):
        cg.Profile.load(tmp_path / "p.json")


def test_a_profile_is_refused_with_anything_else(llm, profile):
    other = copy.deepcopy(llm.model)
    other.model.norm.weight.data *= 1.1
    with pytest.raises(ValueError, match="another model"):
        cg.extract(other, llm.tokenizer, "a", SCHEMA, profile=profile)
    with pytest.raises(ValueError, match="another schema, which differs at 'b'"):
        llm.extract("a", SCHEMA | {"properties": {"a": TEXT}}, profile=profile)
    with pytest.raises(ValueError, match="another schema"):
        llm.extract("a", SCHEMA | {"properties": {"b": TEXT, "a": TEXT}}, profile=profile)
    for more in ({"instructions": "x"}, {"locale": "de"}, {"examples": labels(1)}):
        with pytest.raises((ValueError, TypeError), match=next(iter(more))):
            llm.extract("a", SCHEMA, profile=profile, **more)


@pytest.mark.gpu
def test_a_profile_from_the_cpu_serves_on_a_gpu(llm, profile):
    fixed = cg.Profile(**profile.model_dump() | {"strategy": "fixed"})
    model = copy.deepcopy(llm.model).to("cuda", torch.bfloat16)
    result = cg.extract(model, llm.tokenizer, "aaa new", SCHEMA, profile=fixed)
    assert result.error is None and result.fields["/b"].review is not None


@pytest.fixture
def prompts(monkeypatch):
    seen, real = [], Engine.generate

    def generate(engine, requests, options):
        seen.extend([turn["content"] for turn in one.prompt] for one in requests)
        return real(engine, requests, options)

    monkeypatch.setattr(Engine, "generate", generate)
    return seen


def test_each_text_gets_its_own_examples(llm, profile, prompts):
    texts = ["bbb new", "", "ccc new"]
    results = llm.extract(texts, SCHEMA, profile=profile)
    assert [(one[-2], one[-1]) for one in prompts[:2]] == [
        ('{"a": "bbb"}', "bbb new"),
        ('{"a": "ccc"}', "ccc new"),
    ]
    assert results[1].error and results[1].fields[""].review
    assert results[0].fields.keys() >= {"/a", "/b"}
    assert asyncio.run(llm.aextract(texts, SCHEMA, profile=profile)) == results


@pytest.mark.slow
def test_the_parts_of_a_long_text_get_its_examples(llm, profile, prompts):
    result = llm.extract("ccc new. " * 200, SCHEMA, profile=profile)
    parts = [one for one in prompts if one[-1].startswith("ccc new.") and "Convert" not in one[-1]]
    assert result.error is None and len(parts[0][-1]) < len(result.source)
    assert {one[-2] for one in parts} == {'{"a": "ccc"}'}


@pytest.mark.parametrize("schema", [SCHEMA, {"enum": KINDS}])
def test_evaluate_shows_no_text_its_own_label(llm, prompts, schema):
    labelled = [(text, value if "type" in schema else value["a"]) for text, value in labels(3)]
    assert llm.evaluate(labelled, schema, examples=labelled[:2]).wanted == 3
    assert [len(one) // 2 for one in prompts[:3]] in ([2, 2, 3], [1, 1, 2])
    assert all(len({*one[-1::-2]}) == len(one[-1::-2]) for one in prompts[:3])


@pytest.mark.slow
def test_the_commands(llm, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for part in (llm.model, llm.tokenizer):
        part.save_pretrained("model")
    Path("s.json").write_text(json.dumps(SCHEMA))
    Path("labels.csv").write_text("text;a;b\n" + "\n".join(f"{t};{v['a']};" for t, v in labels(20)))
    task = ["--schema", "s.json", "--model", "model"]
    assert main(["fit", "labels.csv", *task, "--output", "s.json"]) == 1
    assert main(["fit", "labels.csv", *task, "--max-error", "0.05", "--output", "p.json"]) == 0
    assert "45 more labels" in capsys.readouterr().out
    task += ["--profile", "p.json"]
    assert main(["evaluate", "labels.csv", *task, "--output", "report.html"]) == 0
    assert "Every field is flagged" in capsys.readouterr().out
    assert "line 2 of labels.csv" in Path("report.html").read_text()
    assert main(["extract", "aaa 1", *task]) == 0
    assert json.loads(capsys.readouterr().out)["fields"]["/b"]["review"] is True
    llm.extract("aaa 1", SCHEMA, profile="p.json")

    batch = ["batch", "labels.csv", "--column", "text", "--task", "extract", "--output", "out.csv"]
    assert main(batch + task) == 0
    rows = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    assert {(row["a.review"], row["b.review"]) for row in rows} == {("true", "true")}
    assert main(batch + task[:-2]) == 1 and "another --profile" in capsys.readouterr().err
    assert main(["review", "out.csv", "--schema", "s.json", "--output", "review.html"]) == 0
    assert '"text": "ddd 19"' in Path("review.html").read_text()
