"""Is `extract` right, and what does it cost? Beside an earlier commit, and one plain call.

    python -m benchmarks.extraction run results.jsonl extraction.jsonl.xz tasks.jsonl.xz
    python -m benchmarks.extraction report results.jsonl
    python -m benchmarks.extraction precision extraction.jsonl.xz
    python -m benchmarks.extraction joined extraction.jsonl.xz
    python -m benchmarks.extraction pages extraction.jsonl.xz --pages 30 300
    python -m benchmarks.extraction steered

Every task gets the same defaults. Only the public API is used, so that an earlier commit runs it.
"""

import json
import random
import re
import resource
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from operator import eq
from pathlib import Path

import numpy as np

import constrained_gen as cg
from benchmarks.harness import documents, tasks
from benchmarks.harness.clocks import cpu_timed, timed
from benchmarks.harness.judge import read_cases
from benchmarks.harness.models import SHAPES, load_model, load_tokenizer, output_ids, random_model
from benchmarks.harness.options import DEVICE, Script, count, option, shape, some_of
from benchmarks.harness.report import logged, print_environment, print_table
from constrained_gen.api.result import Field

SIX = ("restaurants", "dates", "intents", "requests", "entities", "numbers")
TASKS = (*SIX, "snips", "snips-8", "banking77")
METHODS = ("ours", "earlier", "plain")
COPY = (
    "Extract data from the text as JSON. Copy values from the text. Leave out every field that "
    "the text does not state."
)
MODEL = (
    option(
        "--model",
        "or a shape, such as llama-1b, for random weights",
        default="ibm-granite/granite-4.0-350m",
    ),
    option("--dtype", default="bfloat16"),
    count("--budget", 768, "the default, or one endless reply would fill the context"),
    DEVICE,
)
DATA = option("data", "JSON Lines with task, text, schema and answer", type=Path)
script = Script(__doc__)


def with_random_weights(name, device):
    tokenizer = load_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}a:"
    return random_model(name, tokenizer, device), tokenizer


def load(arguments, **more):
    if arguments.model in SHAPES:
        model, tokenizer = with_random_weights(arguments.model, arguments.device)
    else:
        model, tokenizer = load_model(arguments.model, arguments.dtype, arguments.device)
    model.generation_config.max_new_tokens = arguments.budget
    llm = cg.LLM(model, tokenizer, **more)
    llm.extract("Paid 3 euros on 1 May 2020.", {"properties": {"paid": {"type": "number"}}})
    return llm


def groups_of(paths, task, is_choosing, most):
    """Each is a schema, its examples and its items."""
    name = task.removesuffix("-8")
    choosing, reporting = next(one for path in paths if (one := tasks.halves(path, name))[0])
    others, items = (reporting, choosing) if is_choosing else (choosing, reporting)
    labels = sorted({str(item["answer"]) for item in others + items})
    groups = {}
    for item in items[:most]:
        schema = item.get("schema", {"enum": labels})
        if name == "snips":
            slots = {key: {"type": "string"} for key in item["slots"]}
            schema = {"title": item["group"], "type": "object", "properties": slots}
        groups.setdefault(json.dumps(schema), []).append(item)
    for schema, some in groups.items():
        shown = tasks.by_group(others)[some[0]["group"]][:8] if task != name else []
        yield json.loads(schema), [(one["text"], one["answer"]) for one in shown], some


def plain(llm, texts, schema, examples, **more):
    """One call under the schema's mask, with the prompt that did best for it."""
    greedy = {"do_sample": False, "repetition_penalty": 1.0, **more}
    if "enum" in schema:
        head = "\n".join(["Classify the text. Answer with one of these labels:", *schema["enum"]])
        constraint = cg.choice(schema["enum"], llm.tokenizer)
        return llm.generate([f"{head}\n\nText: {text}" for text in texts], constraint, **greedy)
    shown = {
        key: one for key, one in schema.items() if key not in ("title", "additionalProperties")
    }
    head = f"{COPY}\n\nJSON schema: {schema['title']}\n{json.dumps(shown)}"
    turns = [{"role": "system", "content": head}]
    for text, answer in examples:
        reply = json.dumps(dict(sorted(answer.items(), key=lambda pair: text.find(pair[1]))))
        turns += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
    chats = [[*turns, {"role": "user", "content": text}] for text in texts]
    closed = schema | {"additionalProperties": False}
    return llm.generate(chats, closed, whitespace="single_line", key_order="any", **greedy)


def answers(llm, method, texts, schema, examples=()):
    if method == "plain":
        return plain(llm, texts, schema, examples)
    return llm.extract(texts, schema, examples=examples)


def stored(item, result):
    """Answers are scored later, since an earlier commit cannot."""
    fields = {pointer: vars(one) for pointer, one in result.fields.items()}
    fields = {pointer: one | {"alternatives": ()} for pointer, one in fields.items()}
    return {"text": item["text"], "label": item["answer"], "value": result.value, "fields": fields}


def restored(item):
    fields = {pointer: Field(**one) for pointer, one in item["fields"].items()}
    given = {"value": item["value"], "text": json.dumps(item["value"]), "fields": fields}
    error = "It failed." if item["value"] is None else None
    return cg.Result(**given, token_ids=[], finish="complete", error=error)


def scored(schema, items):
    """An entity is one value, and is right only with both its text and its type."""
    from constrained_gen.tasks.learning.comparison import plain  # an earlier commit lacks it

    def is_same(given, wanted):
        return given["type"] == wanted["type"] and plain(given["text"]) == plain(wanted["text"])

    compare = {"/entities/*": is_same} if '"entities"' in json.dumps(schema) else None
    labelled = [(one["text"], one["label"]) for one in items]
    return cg.score(map(restored, items), labelled, schema, compare=compare)


def at_commit(commit):
    """Runs this command again, with the package as it was at that commit."""
    root = Path(__file__).parents[1]
    given = [str(Path(one).resolve()) if Path(one).exists() else one for one in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        archive = ["git", "-C", root, "archive", commit, "constrained_gen"]
        subprocess.run(["tar", "-xC", folder], input=subprocess.check_output(archive), check=True)
        Path(folder, "benchmarks").symlink_to(root / "benchmarks")
        command = [sys.executable, "-m", __spec__.name, *given, "--methods", "ours"]
        subprocess.run([*command, "--label", "earlier"], cwd=folder, check=True)


@script.command(
    option("results", "a file to add to", type=Path),
    option("data", "files of JSON Lines with task, text and answer", type=Path, nargs="+"),
    *MODEL,
    some_of("--tasks", TASKS),
    some_of("--methods", METHODS),
    count("--items", None, "at most this many of each task"),
    option("--commit", "of the method `earlier`", default="68b4f3e"),
    option("--label", "to store in place of the method's name"),
    option("--choose", "use the half that settings are chosen on", action="store_true"),
)
def run(arguments):
    """Runs the tasks, and adds each item's answer to a file."""
    arguments.results.touch()
    if "earlier" in arguments.methods:
        at_commit(arguments.commit)
    if not (methods := [one for one in arguments.methods if one != "earlier"]):
        return
    llm = load(arguments)
    print_environment(arguments.device, "transformers", "llguidance")
    for task in arguments.tasks:
        groups = list(groups_of(arguments.data, task, arguments.choose, arguments.items))
        for method in methods:
            llm.reset_cache()
            outputs, seconds = [], 0
            for schema, examples, items in groups:
                work = partial(answers, llm, method, [o["text"] for o in items], schema, examples)
                results, spent = cpu_timed(arguments.device, work)
                own = [stored(*pair) for pair in zip(items, results, strict=True)]
                outputs.append({"schema": schema, "items": own})
                seconds += spent
            record = {"model": arguments.model, "task": task, "method": arguments.label or method}
            record |= {"groups": outputs, "seconds": seconds / sum(len(one[2]) for one in groups)}
            with arguments.results.open("a", encoding="utf-8") as file:
                print(json.dumps(record), file=file)
            print(task, record["method"], f"{record['seconds']:.2f} s", flush=True)


def _scored(record):
    schema = {"anyOf": [one["schema"] for one in record["groups"]]}
    return scored(schema, [item for one in record["groups"] for item in one["items"]])


def _figures(record):
    report = _scored(record)
    return np.array([report.f1, report.auroc, record["seconds"]], float)


@script.command(option("results", "the file that `run` wrote", type=Path))
def report(arguments):
    """A table for each model. Of several runs of a task, the last counts."""
    models = {}
    for record in read_cases(arguments.results):
        task = models.setdefault(record["model"], {}).setdefault(record["task"], {})
        task[record["method"]] = record
    for model, found in models.items():
        figures = {task: [_figures(one[m]) for m in METHODS] for task, one in found.items()}
        lines = []
        for task in filter(found.__contains__, TASKS):
            ours = _scored(found[task]["ours"])
            interval = " ({:.2f}–{:.2f})".format(*ours.f1_interval)
            lines.append(_line(task, len(ours.results), figures[task], interval))
            if task == SIX[-1] and found.keys() >= {*SIX}:
                means = np.mean([figures[one] for one in SIX], axis=0)
                lines.append(_line("Mean of these", "", means))
        print_table(lines, model)


def _line(task, items, figures, interval=""):
    (f1, auroc, seconds), earlier, one_call = figures
    line = {"Task": task, "Items": items, "F1": f"{f1:.2f}{interval}"}
    line |= {"Earlier": f"{earlier[0]:.2f}", "Plain": f"{one_call[0]:.2f}"}
    line["AUROC, and earlier"] = f"{auroc:.2f}, {earlier[1]:.2f}"
    return line | {"Cost": f"{seconds / one_call[2]:.1f}"}


@script.command(
    DATA,
    MODEL[0],
    *MODEL[2:],
    some_of(
        "--dtypes", ("float32", "bfloat16", "float16", "int8"), ["float32", "bfloat16", "int8"]
    ),
    count("--items", None, "at most this many of each task"),
)
def precision(arguments):
    """What narrower weights do to the scores. Answers are compared with the first dtype's."""
    print_environment(arguments.device, "transformers", "torchao")
    lines, first = [], None
    for dtype in arguments.dtypes:
        llm, reports = cg.LLM(arguments.model, device=arguments.device, dtype=dtype), {}
        llm.model.generation_config.max_new_tokens = arguments.budget
        for task in SIX:
            groups = []
            for schema, _, items in groups_of([arguments.data], task, False, arguments.items):
                results = llm.extract([one["text"] for one in items], schema)
                groups.append({"schema": schema, "items": list(map(stored, items, results))})
            reports[task] = _scored({"groups": groups})
        values = [result.value for one in reports.values() for result in one.results]
        first = first or values
        line = {"dtype": dtype} | {task.title(): f"{one.f1:.2f}" for task, one in reports.items()}
        means = np.mean([(one.f1, one.auroc) for one in reports.values()], axis=0)
        line |= {"Mean F1": f"{means[0]:.3f}", "Mean AUROC": f"{means[1]:.3f}"}
        line["Same answers"] = f"{sum(map(eq, values, first))} of {len(first)}"
        lines.append(logged(line))
    print_table(lines, arguments.model)


def sentences(path, count):
    """Those of the held-out entities that share the first one's schema."""
    items = tasks.halves(path, "entities")[1]
    return [item for item in items if item["schema"] == items[0]["schema"]][:count]


def _distinct(values):
    """Each entity once, as in the answer for a long text."""
    found = (one for value in values if value for one in value["entities"])
    return {"entities": [*{(one["text"].casefold(), one["type"]): one for one in found}.values()]}


@script.command(DATA, *MODEL, count("--sentences", 100))
def joined(arguments):
    """Entities from single sentences, and from one text of them all."""
    llm, items = load(arguments), sentences(arguments.data, arguments.sentences)
    schema, wanted = items[0]["schema"], _distinct(item["answer"] for item in items)
    texts, lines = [item["text"] for item in items], []
    for name, method, some in (
        ("Single sentences", "ours", texts),
        ("Joined", "ours", [" ".join(texts)]),
        ("Joined, one plain call", "plain", [" ".join(texts)]),
    ):
        work = partial(answers, llm, method, some, schema)
        results, seconds = cpu_timed(arguments.device, work)
        given = _distinct(result.value for result in results)
        report = scored(schema, [{"text": name, "label": wanted, "value": given, "fields": {}}])
        line = {"Texts": name, "Recall": f"{report.recall:.2f}"}
        line["Precision"] = f"{report.precision:.2f}"
        lines.append(line | {"Seconds": f"{seconds:.0f}"})
    print_table(lines, f"{len(items)} sentences")


DATE = {"type": "string", "format": "date"}
FACTS = {
    "contract_number": ({"type": "string"}, "The contract number is KV-20417.", "KV-20417"),
    "landlord": ({"type": "string"}, "The landlord is Ingrid Solberg.", "Ingrid Solberg"),
    "monthly_rent": ({"type": "number"}, "The monthly rent is $1,450.00.", 1450),
    "start_date": (DATE, "The lease starts on 3 June 2025.", "2025-06-03"),
    "tenants": (
        {"type": "array", "items": {"type": "string"}},
        "The tenants are Omar Haddad and Lena Fischer.",
        ["Omar Haddad", "Lena Fischer"],
    ),
}


@script.command(
    DATA,
    *MODEL,
    count("--pages", [30, 300], "of 500 words"),
    count("--documents", 1),
    option("--plain", "add one plain call on the whole text", action="store_true"),
)
def pages(arguments):
    """Five facts at random places among other sentences: F1, time and memory."""
    llm, rng, lines = load(arguments, max_memory="500MB"), random.Random(0), []
    filler = [item["text"] for item in read_cases(arguments.data) if item["task"] == "entities"]
    fields = {key: one[0] for key, one in FACTS.items()}
    schema = {"title": "Lease", "type": "object", "properties": fields, "required": [*fields]}
    wanted = {key: one[2] for key, one in FACTS.items()}

    def document(words):
        found = []
        while words > 0:
            found.append(rng.choice(filler))
            words -= len(found[-1].split())
        for _, sentence, _ in FACTS.values():
            found.insert(rng.randrange(len(found)), sentence)
        return "\n".join(found)

    for size in arguments.pages:
        texts = [document(500 * size) for _ in range(arguments.documents)]
        for method in ["ours", *["plain"] * arguments.plain]:
            work = partial(answers, llm, method, texts, schema)
            results, seconds = cpu_timed(arguments.device, work)
            f1 = cg.score(results, [(text, wanted) for text in texts], schema).f1
            line = {"Pages": size, "Method": method, "F1": f"{f1:.2f}"}
            line["Seconds a page"] = f"{seconds / size / len(texts):.2f}"
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            lines.append(line | {"Peak memory, MB": peak // 1024})
    print_table(lines, arguments.model)


@script.command(DEVICE, shape("llama-1b"), count("--rows", 512), count("--rounds", 3))
def steered(arguments):
    """Seconds for invoices of about 1,100 tokens, with random weights steered to right answers."""
    from benchmarks.harness.steering import steered_runtime  # an earlier commit cannot import it

    model, tokenizer = with_random_weights(arguments.shape, device := arguments.device)
    llm, targets = cg.LLM(model, tokenizer), []
    rng, source, seconds = random.Random(0), documents.invoices(0, 3), defaultdict(list)
    schema = json.loads(next(source).schema) | {"title": "Invoice"}
    methods = {
        "One plain call": partial(plain, llm, schema=schema, examples=()),
        "The same, with `logprobs=True`": partial(
            plain, llm, schema=schema, examples=(), logprobs=True
        ),
        "`extract`": partial(llm.extract, schema=schema),
    }
    with steered_runtime(targets):
        for name, method in [*methods.items()] * (arguments.rounds + 1):
            written = [next(source).text for _ in range(arguments.rows)]
            targets[:] = [output_ids(tokenizer, one) for one in written]
            stated = (re.sub(r'[\[\]{}"]', "", one) for one in written)
            texts = [f"{documents.words(rng, 900)}\n{one}" for one in stated]
            results, spent = timed(device, partial(method, texts))
            assert [one.value for one in results] == [*map(json.loads, written)]
            seconds[name].append(spent)
    lines = [{"Call": name, "Seconds": f"{np.median(s[1:]):.1f}"} for name, s in seconds.items()]
    print_table(lines, f"{arguments.rows} invoices")


if __name__ == "__main__":
    script.run()
