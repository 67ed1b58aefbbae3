"""How fast is a structured job, beside vLLM, on a model that neither engine steers?

    python -m benchmarks.vllm_race train model
    python -m benchmarks.vllm_race run model --vllm vllm-env/bin/python --data maskbench.jsonl.xz

Cases:
    documents   an invoice from each of 512 documents after a shared instruction
    short       an invoice for each of 2,048 prompts of 20 words
    single      8 documents, one call each
    turn        8 turns of a chat of about 12,000 tokens, each with 300 more and a free answer of 21
    schemas     as documents, with another schema in each row
    maskbench   the same with real schemas from --data, which the model has not learnt
    tight       as documents, with a budget of 100 tokens, which closes most rows
    logprobs    as documents, with log-probabilities
    tools       as documents, with each invoice as a tool call
    thinking    as documents, with each invoice after a block of thinking
    extract     as documents, through `extract`
    random      as documents, on random weights, so that every row runs into a budget of 130

Add /free to a case for no schema. Every call has new texts and new schemas, and engines take turns.
Exits with 1 if one of our outputs is not valid.
"""

import gc
import json
import random
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

import constrained_gen as cg
from benchmarks.harness import training
from benchmarks.harness.clocks import turn_off_cudnn_attention
from benchmarks.harness.documents import INVOICE, document_prompts, unseen, words
from benchmarks.harness.judge import fault, read_cases, validator
from benchmarks.harness.models import load_tokenizer, with_random_weights
from benchmarks.harness.options import DEVICE, TOKENIZER, Script, count, option, shape, some_of
from benchmarks.harness.report import logged, print_environment, print_table
from benchmarks.harness.vllm_process import Vllm

BUDGET, BUDGETS = 512, {"tight": 100, "random": 130, "turn": 21}
WITH_VLLM = ("documents", "short", "single", "turn", "schemas", "maskbench")
CASES = (*WITH_VLLM, "tight", "logprobs", "tools", "thinking", "extract", "random")
OURS = "Ours"
script = Script(__doc__)


class Job(NamedTuple):
    case: str
    calls: list[list[str | list[dict]]]  # of texts or chats
    schemas: dict | list[dict] | None  # one, or one for each text of a call
    budget: int
    history: list[dict] | None = None  # a chat that is read before the clock starts

    def first_rows(self, count):
        schemas = self.schemas[:count] if isinstance(self.schemas, list) else self.schemas
        return self._replace(calls=[self.calls[0][:count]], schemas=schemas)


class Measurement(NamedTuple):
    seconds: float
    tokens: int
    rows: int
    invalid: int


def new_invoice_schema(rng):
    """With a currency that no cache has."""
    currency = {"enum": ["EUR", "USD", "GBP", "JPY", f"X{rng.getrandbits(40):x}"]}
    return {**INVOICE, "properties": {**INVOICE["properties"], "currency": currency}}


def turns(rng):
    """The history has answers of its own, so that both engines read the same tokens."""
    chat = [{"role": role, "content": words(rng, 238)} for role in ["user", "assistant"] * 20]
    history = [*chat, {"role": "user", "content": words(rng, 238)}]
    calls = [[history]]
    for _ in range(8):
        answer = {"role": "assistant", "content": words(rng, 18)}
        calls.append([[*calls[-1][0], answer, {"role": "user", "content": words(rng, 248)}]])
    return Job("turn", calls[1:], None, BUDGETS["turn"], history)


def job_of(case, seed, rows, real_schemas):
    rng, (name, _, free) = random.Random(f"{case} {seed}"), case.partition("/")
    if name == "turn":
        return turns(rng)
    if name == "short":
        calls = [[words(rng, 20) for _ in range(4 * rows)]]
    elif name == "single":
        calls = [[text] for text in document_prompts(rng, 8)]
    else:
        calls = [document_prompts(rng, rows)]
    if free:
        schemas = None
    elif name == "maskbench":
        schemas = real_schemas(rng, rows)
    elif name == "schemas":
        schemas = [new_invoice_schema(rng) for _ in range(rows)]
    else:
        schemas = new_invoice_schema(rng)
    return Job(name, calls, schemas, BUDGETS.get(name, BUDGET))


def measured(job, seconds, rows):
    """`rows` have the JSON text and the number of tokens of each output."""
    if isinstance(job.schemas, list):
        faults = map(fault, job.schemas, (text for text, _ in rows))
    else:
        made = job.schemas and validator(job.schemas)
        faults = (made and fault(job.schemas, text, made) for text, _ in rows)
    invalid = sum(map(bool, faults))
    return Measurement(seconds, sum(tokens for _, tokens in rows), len(rows), invalid)


class Ours:
    def __init__(self, folder, device, memory):
        self._llm, self._memory = cg.LLM(folder, device=device, max_memory=memory), memory
        self._untrained = None

    def takes(self, schema):
        try:
            return cg.json_schema(unseen(schema), self._llm.tokenizer).min_tokens <= BUDGET
        except cg.ConstraintError:
            return False

    def run(self, job):
        llm = self._llm_for(job.case)
        start = time.perf_counter()
        results = [one for texts in job.calls for one in self._call(llm, job, texts)]
        seconds = time.perf_counter() - start
        assert all(one.path == "fast" for one in results), results[0].path_reason
        calls = (one.calls or one.closed_calls for one in results)
        texts = (own[0].json if own else one.text for one, own in zip(results, calls, strict=True))
        tokens = (len(one.token_ids) for one in results)
        return measured(job, seconds, list(zip(texts, tokens, strict=True)))

    def _call(self, llm, job, texts):
        schemas, options = job.schemas, {"max_new_tokens": job.budget, "do_sample": True}
        # vLLM's default. With random weights it is transformers', which makes a mask at every step.
        options["top_k"] = 50 if job.case == "random" else 0
        if job.case == "logprobs":
            options["logprobs"] = True
        elif job.case == "thinking":
            options["thinking"] = cg.Thinking(*training.THINKING_TAGS)
            options["chat_template_kwargs"] = {"form": training.THINKING}
        elif job.case == "tools":
            tools = [training.tool(schemas)]
            schemas = cg.tool_call(tools, llm.tokenizer, format="hermes", tool_choice="required")
            options["chat_template_kwargs"] = {"form": training.TOOL_CALL}
        return (llm.extract if job.case == "extract" else llm.generate)(texts, schemas, **options)

    def _llm_for(self, case):
        if case == "random" and not self._untrained:
            model = with_random_weights(self._llm.model.config, self._llm.model.device)
            self._untrained = cg.LLM(model, self._llm.tokenizer, max_memory=self._memory)
        elif case != "random" and self._untrained:  # the peers need its memory
            self._untrained = self._untrained.close()
            gc.collect()
            torch.cuda.empty_cache()
        return self._untrained or self._llm


class Race:
    """`peers` maps names to `Vllm`s."""

    def __init__(self, ours, peers, arguments):
        self._ours, self._peers, self._arguments = ours, peers, arguments
        self._fastest = None  # of the peers, on `documents`

    def measure(self, case):
        """By engine, its timed calls; none for a peer that ran into the time limit.

        A first call is not timed. vLLM has recorded its CUDA graphs by then, and we have recorded
        those of `documents`.
        """
        arguments, found = self._arguments, {name: [] for name in (OURS, *self._peers_for(case))}
        first = job_of(case.replace("maskbench", "schemas"), 0, arguments.rows, None)
        has_new_graphs = first.case in ("short", "random")
        for name in found:
            self._run(
                name, first.first_rows(arguments.rows if name == OURS and has_new_graphs else 16)
            )
        for seed in range(1, 1 + arguments.rounds):
            spent = {name: sum(one.seconds for one in own) for name, own in found.items()}
            names = [name for name in (OURS, *self._running()) if name in found]
            if not (names := [name for name in names if spent[name] < arguments.seconds]):
                break
            job = job_of(case, seed, arguments.rows, self._real_schemas)
            for name in names:
                if measurement := self._run(name, job):
                    found[name].append(logged(measurement, case, name))
        if case == "documents" and (timed := [name for name in self._running() if found.get(name)]):
            self._fastest = min(timed, key=lambda name: min(found[name]).seconds)
        return found

    def _peers_for(self, case):
        """Where rows share a schema, the backend that won `documents` runs alone."""
        name, peers = case.partition("/")[0], self._running()
        if name not in self._arguments.vllm_cases:
            return []
        is_shared = name not in ("schemas", "maskbench")
        return [self._fastest] if is_shared and self._fastest in peers else list(peers)

    def _run(self, name, job):
        if job.history:
            self._run(name, job._replace(calls=[[job.history]], history=None))
        if name == OURS:
            return self._ours.run(job)
        settings = {"max_tokens": job.budget, "logprobs": 0 if job.case == "logprobs" else None}
        self._peers[name].send("run", job.calls, job.schemas, settings)
        answer = self._peers[name].receive(self._arguments.time_limit)
        return answer and measured(job, *answer)

    def _running(self):
        return {name: peer for name, peer in self._peers.items() if not peer.is_closed}

    def _real_schemas(self, rng, count):
        """A sample of those that every engine takes."""
        listed = (case["schema"] for case in read_cases(self._arguments.data))
        left = [schema for schema in listed if schema and isinstance(schema, dict)]
        rng.shuffle(left)
        found, peers = [], self._running().values()
        while some := [left.pop() for _ in range(count - len(found))]:
            for peer in peers:
                peer.send("takes", some)
            verdicts = list(map(self._ours.takes, some)), *(peer.receive() for peer in peers)
            found += (one for one, *taken in zip(some, *verdicts, strict=True) if all(taken))
        return list(map(unseen, found))


def case_row(case, found, peers, time_limit):
    seconds = {name: median(one.seconds for one in own) for name, own in found.items() if own}
    rates = {name: median(one.tokens / one.seconds for one in found[name]) for name in seconds}
    row = {"Case": case}
    for name in (OURS, *peers):
        if name in seconds:
            invalid = sum(one.invalid for one in found[name]) / sum(one.rows for one in found[name])
            row[name] = f"{seconds[name]:.2f} s, {rates[name]:,.0f}/s, {invalid:.1%} invalid"
        else:
            row[name] = f"over {time_limit} s" if name in found else ""
    others = seconds.keys() - {OURS}
    row["By time"] = (others and f"{min(map(seconds.get, others)) / seconds[OURS]:.2f}×") or ""
    row["By tokens/s"] = (others and f"{rates[OURS] / max(map(rates.get, others)):.2f}×") or ""
    return row


def vllm_settings(arguments, backend):
    """Its defaults, which are tuned for this use, but for a cache that leaves room for ours."""
    return {
        "model": str(arguments.folder),
        "structured_outputs_config": {"backend": backend},
        "kv_cache_memory_bytes": arguments.cache_gb * 10**9,
        "gpu_memory_utilization": 0.1,  # only checked, since the cache's size is given
    } | json.loads(arguments.vllm_settings)


FOLDER = option("folder", "of the trained model", type=Path)


@script.command(FOLDER, DEVICE, shape("llama-1b"), TOKENIZER, count("--steps", 450))
def train(arguments):
    """Trains the model and saves it. That takes under a minute on an H100."""
    turn_off_cudnn_attention(arguments.device)
    tokenizer = load_tokenizer(arguments.tokenizer)
    tokenizer.chat_template = training.TEMPLATE
    model = training.trained_model(arguments.shape, tokenizer, arguments.device, arguments.steps)
    model.save_pretrained(arguments.folder)
    tokenizer.save_pretrained(arguments.folder)


@script.command(
    FOLDER,
    some_of(
        "--cases",
        [*CASES, *(f"{case}/free" for case in WITH_VLLM[:3])],
        [*CASES, "single/free"],
    ),
    option("--data", "schemas in MaskBench's layout", type=Path),
    option("--vllm", "the Python of an environment that has vLLM; without it, we run alone"),
    some_of("--backends", ["xgrammar", "guidance"], help="of vLLM, each in a process"),
    some_of("--vllm-cases", CASES[:8], list(WITH_VLLM)),
    option("--vllm-settings", "more keywords for vllm.LLM, as JSON", default="{}"),
    count("--cache-gb", 12, "each engine's KV cache"),
    count("--rows", 512),
    count("--rounds", 3),
    count("--seconds", 12, "after which an engine gets no further round of a case"),
    count("--time-limit", 300, "seconds for a call of vLLM, after which it leaves the race"),
    DEVICE,
)
def run(arguments):
    """Times each case, from texts and schemas to outputs. The ratios are to vLLM's best."""
    if "maskbench" in arguments.cases and not arguments.data:
        script.parser.error("the case maskbench needs --data")
    with ExitStack() as stack:
        peers = {
            f"vLLM, {backend}": stack.enter_context(
                closing(Vllm(arguments.vllm, vllm_settings(arguments, backend)))
            )
            for backend in (arguments.backends if arguments.vllm else ())
        }
        turn_off_cudnn_attention(arguments.device)
        print_environment(arguments.device, "transformers", "llguidance")
        ours = Ours(arguments.folder, arguments.device, arguments.cache_gb * 10**9)
        ours.run(job_of("documents", "start", arguments.rows, None))  # while vLLM starts
        race = Race(ours, peers, arguments)
        rows, invalid = [], 0
        for case in arguments.cases:
            found = race.measure(case)
            rows.append(logged(case_row(case, found, peers, arguments.time_limit)))
            invalid += sum(one.invalid for one in found[OURS])
    print_table(rows)
    return invalid > 0


if __name__ == "__main__":
    script.run()
