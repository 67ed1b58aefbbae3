"""Are reasoned answers and tool calls right? Beside unconstrained generation and xgrammar.

    python -m benchmarks.quality run tasks.jsonl.xz results.jsonl --model NAME
    python -m benchmarks.quality report results.jsonl

Every method decodes greedily in our runtime, and the peers get the prompts that did best for them.
"""

import importlib
import json
from functools import partial
from pathlib import Path

import constrained_gen as cg
from benchmarks.harness import tasks
from benchmarks.harness.clocks import cpu_timed
from benchmarks.harness.judge import read_cases
from benchmarks.harness.libraries import xgrammar_tool_calls
from benchmarks.harness.models import load_model
from benchmarks.harness.options import DEVICE, Script, count, option, some_of
from benchmarks.harness.report import print_environment, print_table
from benchmarks.harness.steering import masked_by_xgrammar, without_drafts
from constrained_gen.api.constraint import compiled_of
from constrained_gen.chat.prompts import Chat, token_ids

METHODS = "ours", "unconstrained", "xgrammar"
RAW = {"chat_template_kwargs": {"chat_template": "{{ messages[0].content }}"}}
script = Script(__doc__)


def peer(llm, method, prompts, compile_all, budget, **more):
    """The texts of free replies, or of those under the grammars that `compile_all` makes."""
    settings = {"max_new_tokens": budget, "do_sample": False, "repetition_penalty": 1.0, **more}
    if method == "unconstrained":
        results = llm.generate(prompts, None, **settings)
    else:
        import xgrammar

        width, eos = llm.model.config.vocab_size, [llm.tokenizer.eos_token_id]
        info = xgrammar.TokenizerInfo.from_huggingface(
            llm.tokenizer, vocab_size=width, stop_token_ids=eos
        )
        grammars = compile_all(xgrammar.GrammarCompiler(info))
        with without_drafts(), masked_by_xgrammar(grammars, width):
            results = llm.generate(prompts, None, **settings)
    return [result.text for result in results]


def scored(is_right, confidence=None, group=""):
    fields = [] if confidence is None else [(confidence, is_right)]
    return {"counts": [is_right, 1, 1], "fields": fields, "group": group}


def gsm8k(llm, method, items):
    if method == "ours":
        results = llm.extract([item["text"] for item in items], int, reason_first=300)
        for item, result in zip(items, results, strict=True):
            yield scored(result.value == item["answer"], result.fields[""].confidence)
        return
    prompts = [f"{item['text']}\n\nThink step by step." for item in items]
    if method == "xgrammar":
        form = ' Answer as {"reasoning": "all your steps", "answer": an integer}.'
        prompts = [prompt + form for prompt in prompts]
    fields = {"reasoning": {"type": "string"}, "answer": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    texts = peer(llm, method, prompts, lambda c: [c.compile_json_schema(schema)] * len(items), 320)
    for item, text in zip(items, texts, strict=True):
        yield scored(tasks.last_number(text) == item["answer"])


def bfcl(llm, method, items):
    options = {"parallel": True, "model": llm.model}
    constraints = [cg.tool_call(item["tools"], llm.tokenizer, **options) for item in items]
    texts = [item["text"] for item in items]

    def compile_all(compiler):
        in_tags = "<tool_call>" in llm.tokenizer.chat_template
        return [xgrammar_tool_calls(compiler, item["tools"], in_tags) for item in items]

    if method == "ours":
        results = llm.generate(texts, constraints, max_new_tokens=256, do_sample=False)
        calls = [[(call.name, json.loads(call.json)) for call in one.calls] for one in results]
    else:  # the very prompts, tools included, that ours reads
        chats = [
            Chat(text, {}, compiled_of(one)) for text, one in zip(texts, constraints, strict=True)
        ]
        prompts = [llm.tokenizer.decode(ids) for ids in token_ids(chats, llm.tokenizer)]
        replies = peer(llm, method, prompts, compile_all, 256, split_special_tokens=False, **RAW)
        calls = [
            [
                (one["name"], one.get("arguments"))
                for one in tasks.json_values(text)
                if "name" in one
            ]
            for text in replies
        ]
    for item, some in zip(items, calls, strict=True):
        yield scored(tasks.are_calls_right(some, item["answer"]), group=item["group"])


TASKS = {"gsm8k": gsm8k, "bfcl": bfcl}


@script.command(
    option("data", "JSON Lines with task, text and answer", type=Path),
    option("results", "a file to add to", type=Path),
    option("--model", default="ibm-granite/granite-4.0-350m"),
    DEVICE,
    option("--dtype", default="float32"),
    some_of("--tasks", TASKS),
    some_of("--methods", METHODS),
    count("--items", None, "at most this many of each task"),
    option("--choose", "use the half that settings are chosen on", action="store_true"),
)
def run(arguments):
    """Runs the tasks, and adds each item's score to a file."""
    llm = cg.LLM(*load_model(arguments.model, arguments.dtype, arguments.device))
    print_environment(arguments.device, "transformers", "llguidance", "xgrammar")
    if "xgrammar" in arguments.methods:
        importlib.import_module("xgrammar")  # before the clock starts
    for task in arguments.tasks:
        choosing, reporting = tasks.halves(arguments.data, task)
        items = choosing if arguments.choose else reporting
        if task == "bfcl" and arguments.items:
            groups = tasks.by_group(items).values()
            items = [item for some in groups for item in some[: arguments.items // len(groups)]]
        for method in arguments.methods:
            llm.reset_cache()
            scoring = TASKS[task](llm, method, items[: arguments.items])
            scores, seconds = cpu_timed(
                arguments.device, partial(list, scoring)
            )  # runs the generator
            record = {"model": arguments.model, "task": task, "method": method, "items": scores}
            record["seconds"] = seconds / len(scores)
            with arguments.results.open("a", encoding="utf-8") as file:
                print(json.dumps(record), file=file)
            print(task, method, f"{tasks.f1([one['counts'] for one in scores]):.3f}", flush=True)


@script.command(option("results", "the file that `run` wrote", type=Path))
def report(arguments):
    """A table for each model, with confidence intervals."""
    models = {}
    for record in read_cases(arguments.results):
        for group in sorted({item.get("group", "") for item in record["items"]}):
            items = [item for item in record["items"] if item.get("group", "") == group]
            task = models.setdefault(record["model"], {}).setdefault((record["task"], group), {})
            score = tasks.with_interval(tasks.f1, [item["counts"] for item in items])
            task[record["method"]] = record | {"items": items, "score": score}
    for model, found in models.items():
        models[model] = dict(sorted(found.items(), key=lambda pair: list(TASKS).index(pair[0][0])))
        print_table([_line(" ".join(key), one) for key, one in models[model].items()], model)


def _line(name, methods):
    shown, ours = "{:.2f} ({:.2f}–{:.2f})".format, methods["ours"]["items"]
    line = {"Task": name.strip(), "Items": len(ours)}
    line |= {method: shown(*methods[method]["score"]) for method in METHODS}
    fields = [item["fields"] for item in ours]
    line["AUROC"] = ""
    if any(fields):
        line["AUROC"] = shown(*tasks.with_interval(tasks.auroc, fields))
    return line | {"Seconds": " / ".join(f"{methods[one]['seconds']:.1f}" for one in METHODS)}


if __name__ == "__main__":
    script.run()
