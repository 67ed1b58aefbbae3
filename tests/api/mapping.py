"""A program for `test_llm_pickling`: `datasets.map` in forks of a parent that has generated."""

import json
import multiprocessing
import os
import sys

import datasets
import torch

import constrained_gen as cg
from constrained_gen.api import loaded

SCHEMA = {"type": "string", "pattern": "^[a-z]{5}$"}


class Labeller:
    def __init__(self, llm):
        self.llm = llm

    def label(self, row):
        return {"answer": self.llm.generate(row["text"], SCHEMA, max_new_tokens=20).value}


def closure(llm, constraint):
    def label(batch):
        results = llm.generate(batch["text"], constraint, max_new_tokens=20)
        torch.ones(10**6).sum()  # which hangs in a fork that has its parent's OpenMP team
        more = {"worker": os.getpid(), "loads": int(os.environ["LOADS"])}
        return {"answer": [one.value for one in results]} | {
            name: [value] * len(results) for name, value in more.items()
        }

    return label


def inherited(text):
    return Labeller(LLM).label({"text": text})["answer"]


def counted_load(*arguments, load=loaded.load_model):
    os.environ["LOADS"] = str(int(os.environ.get("LOADS", 0)) + 1)
    return load(*arguments)


if __name__ == "__main__":
    loaded.load_model = counted_load
    LLM, rows = cg.LLM(sys.argv[1]), datasets.load_from_disk(sys.argv[2])
    texts, constraint = list(rows["text"]), cg.json_schema(SCHEMA, LLM.tokenizer)
    found = {"parent": os.getpid(), "expected": list(map(inherited, texts))}
    torch.ones(10**6).sum()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        found["inherited"] = pool.map(inherited, texts)
    torch.ones(10**6).sum()
    mapped = rows.map(closure(LLM, constraint), batched=True, batch_size=2, num_proc=2)
    found |= {"closure": mapped["answer"][:], "workers": mapped["worker"][:]}
    found["loads"] = mapped["loads"][:]
    found["method"] = rows.map(Labeller(LLM).label, num_proc=2)["answer"][:]
    print(json.dumps(found))
