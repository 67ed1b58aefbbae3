"""The runtime on a simulated device with the limits of Apple's GPUs, against the CPU."""

import copy
import faulthandler
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import constrained_gen as cg
from constrained_gen.kernels.attention import torch_backend
from constrained_gen.kernels.patching import Launcher
from tests import toys
from tests.cases import SCHEMA
from tests.runtime.cases import KINDS, model_of_kind, text
from tests.simulated_devices import SIM1, imitate_mps, with_simulated_devices

PROMPTS = [text(0, 80) + "a", text(0, 80) + "b", "c"]


def on_both(kind="full"):
    tokenizer = toys.byte_level()
    model = model_of_kind(kind, tokenizer)
    moved = copy.deepcopy(model).to(SIM1)
    imitate_mps()
    return model, moved, tokenizer


def texts(results):
    assert {(one.path, one.path_reason) for one in results} == {("fast", None)}
    return [one.text for one in results]


@pytest.mark.parametrize(
    "kind", [pytest.param(one, marks=[pytest.mark.extended] * (one != "full")) for one in KINDS]
)
@with_simulated_devices
def test_each_kind_of_cache_gives_the_cpus_answers(kind):
    model, moved, tokenizer = on_both(kind)
    expected = cg.generate(model, tokenizer, PROMPTS, SCHEMA, max_new_tokens=50)
    found = cg.generate(moved, tokenizer, PROMPTS, SCHEMA, max_new_tokens=50)
    assert texts(found) == texts(expected)


@with_simulated_devices
def test_a_seed_gives_the_cpus_samples_on_both_paths():
    model, moved, tokenizer = on_both()
    options = {"max_new_tokens": 6, "do_sample": True, "top_k": 40, "top_p": 0.9, "min_p": 0.01}
    options |= {"repetition_penalty": 1.2, "logprobs": True}

    def run(model, seed, **more):
        return cg.generate(model, tokenizer, ["a", "bc"], None, seed=seed, **options, **more)

    expected = texts(run(model, 1))
    assert texts(run(moved, 1)) == expected != texts(run(moved, 2))
    assert [one.text for one in run(moved, 1, fast=False)] == expected


@with_simulated_devices
def test_a_seed_reaches_the_devices_own_generator_and_leaves_it_as_it_was():
    _, moved, tokenizer = on_both()
    options = {"max_new_tokens": 6, "do_sample": True, "temperature": 3.0, "num_beams": 2}
    found = []
    for before, seed in enumerate((1, 1, 2)):
        torch.manual_seed(before)
        state = torch.sim.get_rng_state()
        found.append(cg.generate(moved, tokenizer, "a", None, seed=seed, **options).text)
        assert torch.equal(torch.sim.get_rng_state(), state)
    assert found[0] == found[1] != found[2]


@with_simulated_devices
def test_ranking_gives_the_cpus_probabilities():
    model, moved, tokenizer = on_both()
    expected = dict(cg.rank(model, tokenizer, "a", ["yes", "no", "not yet"]))
    found = dict(cg.rank(moved, tokenizer, "a", ["yes", "no", "not yet"]))
    assert found == pytest.approx(expected, rel=1e-3)


@with_simulated_devices
def test_callers_on_both_paths_take_turns_on_the_device():
    model, moved, tokenizer = on_both()

    def ask(llm, number):
        return llm.generate("abcdef"[number], max_new_tokens=5, fast=number % 2 == 0).text

    with cg.LLM(model, tokenizer) as first, cg.LLM(moved, tokenizer) as second:
        with ThreadPoolExecutor(6) as pool:
            found = list(pool.map(ask, [second] * 6, range(6)))
        assert found == [ask(first, number) for number in range(6)]


def test_a_seed_works_where_triton_cannot_compile(model, tokenizer, monkeypatch):
    def fail(*args):
        raise RuntimeError("ptxas does not know this card")

    def run():
        return cg.generate(
            model, tokenizer, "a", None, max_new_tokens=6, do_sample=True, seed=1, fast=False
        ).text

    expected = run()
    ops = pytest.importorskip("constrained_gen.kernels.triton_ops")
    monkeypatch.setattr(ops, "exponential", fail)
    monkeypatch.setattr(Launcher, "for_this_machine", lambda: Launcher(ops, "cpu"))
    assert run() == expected


def test_attention_comes_in_few_shapes_where_torch_keeps_each(model, tokenizer, monkeypatch):
    prompts, shapes = [text(length, length) for length in range(17, 64)], set()
    expected = texts(cg.generate(model, tokenizer, prompts, None, max_new_tokens=1))
    attend = torch.nn.functional.scaled_dot_product_attention

    def noting(query, key, *args, **kwargs):
        shapes.add((query.shape[2], key.shape[2]))
        return attend(query, key, *args, **kwargs)

    monkeypatch.setattr(torch_backend, "_keeps_shapes", lambda device: True)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    found = [cg.generate(model, tokenizer, one, None, max_new_tokens=1) for one in prompts]
    assert texts(found) == expected and shapes == {(32, 32), (48, 48), (64, 64)}


@with_simulated_devices
def test_a_processor_may_ask_the_runtime_during_its_own_turn():
    _, moved, tokenizer = on_both()
    answers = []

    def asking(input_ids, scores):
        answers.append(llm.generate("b", max_new_tokens=2))
        return scores

    faulthandler.dump_traceback_later(60, exit=True)  # a deadlock would never end
    with cg.LLM(moved, tokenizer) as llm:
        llm.generate("a", max_new_tokens=2, logits_processor=[asking])
    assert len(texts(answers)) == 2
