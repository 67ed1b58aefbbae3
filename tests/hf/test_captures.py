"""The fallback draws no random numbers while another thread captures a CUDA graph."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import constrained_gen as cg
from constrained_gen.models import threads
from constrained_gen.models.threads import capturing_on
from tests import toys

CPU = torch.device("cpu")  # stands in for a GPU
OPTIONS = {"do_sample": True, "fast": False, "max_new_tokens": 8, "min_new_tokens": 8}


def may_capture():
    with capturing_on(CPU) as answer:
        return answer


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("more", [{}, {"num_beams": 2}, {"seed": 0, "top_h": 0.5}], ids=str)
def test_no_capture_starts_during_a_draw(model, tokenizer, monkeypatch, more):
    if more.keys() - {"seed"} - vars(model.generation_config).keys():
        pytest.skip("this transformers lacks the setting")
    answers, multinomial = [], torch.multinomial

    def draw(*args, **kwargs):
        answers.append(on_another_thread(may_capture))
        return multinomial(*args, **kwargs)

    monkeypatch.setattr(threads, "_LONGEST_WAIT", 0)
    monkeypatch.setattr(torch, "multinomial", draw)
    cg.generate(model, tokenizer, "Q", None, **OPTIONS, **more)
    for _ in cg.stream(model, tokenizer, "Q", None, **OPTIONS):
        assert may_capture()
    assert len(answers) >= 16 and not any(answers) and on_another_thread(may_capture)


def test_nor_during_a_pass_with_dropout(tokenizer, monkeypatch):
    model, answers = toys.tiny_model(tokenizer).train(), []
    model.register_forward_hook(lambda *_: answers.append(on_another_thread(may_capture)))
    monkeypatch.setattr(threads, "_LONGEST_WAIT", 0)
    cg.rank(model, tokenizer, "Q", ["yes", "no"])
    cg.generate(model, tokenizer, "Q", None, max_new_tokens=2)
    assert answers and not any(answers)


def test_a_capture_runs_between_two_steps(model, tokenizer, monkeypatch):
    events = []

    def capture():
        with capturing_on(CPU) as answer:
            time.sleep(0.05)  # in which a step would be noted
            events.append(answer)

    def step(input_ids, scores):
        events.append("step")
        if len(events) == 2:
            thread.start()
            while not threads.exclusive.locked():
                time.sleep(0.001)
        return scores

    monkeypatch.setattr(threads, "_LONGEST_WAIT", 30)
    thread = threading.Thread(target=capture)
    cg.generate(model, tokenizer, "Q", None, logits_processor=[step], **OPTIONS)
    thread.join()
    assert events == ["step"] * 2 + [True] + ["step"] * 6


def test_a_call_that_raises_lets_captures_run(model, tokenizer):
    with pytest.raises(ZeroDivisionError):
        cg.generate(model, tokenizer, "Q", None, logits_processor=[lambda ids, scores: 1 / 0])
    assert on_another_thread(may_capture)


def test_a_stream_can_be_closed_during_a_capture(model, tokenizer):
    stream = cg.stream(model, tokenizer, "Q", None, **OPTIONS)
    next(stream)
    with ThreadPoolExecutor(1) as pool, capturing_on(CPU):
        pool.submit(stream.close).result(timeout=30)
