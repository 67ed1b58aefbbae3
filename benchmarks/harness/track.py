"""The ways from prompts to tokens that `benchmarks.loop` compares, run over the same documents."""

import gc
import json
import random
from contextlib import closing
from functools import partial
from statistics import median

import torch
from transformers import TopKLogitsWarper

import constrained_gen as cg
from benchmarks.harness.clocks import timed
from benchmarks.harness.contenders import BASELINE, OURS
from benchmarks.harness.documents import NOUNS
from benchmarks.harness.race import Entrant
from constrained_gen.runtime import loop
from constrained_gen.runtime.passes import Feed

OWN, BARE, KWARGS = "cg.generate", "logits_processor()", "generate_kwargs()"
ON_GRAPHS = " on our graphs"
PROMPT_TOKENS, TOP_K = 24, 50


def time_ratio(laps, path):
    """Round by round, since rounds have other documents."""
    return median(lap["seconds"][path] / lap["seconds"][BASELINE] for lap in laps)


class Track:
    """Each path takes prompts and compiled schemas, and returns the new tokens of each row."""

    def __init__(self, model, tokenizer, peers, budget):
        self.model, self.tokenizer, self.budget = model, tokenizer, budget
        self.entrants = {name: Entrant(name, model, tokenizer) for name in (OURS, *peers)}
        # Ours is first, so that its first call finds nothing warmed up by another's.
        self.paths = {
            OWN: self.own,
            BASELINE: self.stock,
            KWARGS: self.with_kwargs,
            BARE: partial(self.with_processors, OURS),
            **{name: partial(self.with_processors, name) for name in peers},
        }
        if model.device.type == "cuda":
            self.paths |= {name + ON_GRAPHS: partial(self.on_graphs, name) for name in peers}

    def round(self, documents, turn, case="", **options):
        """The seconds by path, the rows' tokens, and the paths with a wrong output."""
        chance, tokenizer = random.Random(turn), self.tokenizer
        encode = partial(tokenizer.encode, add_special_tokens=False)
        words = (" ".join(chance.choices(NOUNS.split(), k=PROMPT_TOKENS)) for _ in documents)
        # Equal lengths, so that the compiled model meets one shape.
        prompts = [tokenizer.decode(encode(text)[:PROMPT_TOKENS]) for text in words]
        rows = [[*encode(document.text), tokenizer.eos_token_id] for document in documents]
        self.model.aim([tokenizer.encode(prompt) for prompt in prompts], rows)
        names, seconds, wrong = list(self.paths), {}, set()
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            compiled = None if name == BASELINE else self.compiled(name, case, documents)
            gc.collect()  # Nobody pays for the garbage of the one before.
            call = partial(self.paths[name], prompts, compiled, **options)
            found, seconds[name] = timed(self.model.device, call)
            if any(new[: len(row)] != row for new, row in zip(found, rows, strict=True)):
                wrong.add(name)
        return seconds, rows, wrong

    def compiled(self, path, case, documents):
        """Schemas are marked, or a path would find caches warmed on these very documents."""
        entrant = self.entrants.get(path.removesuffix(ON_GRAPHS), self.entrants[OURS])
        marked = ({**json.loads(one.schema), "$comment": path + case} for one in documents)
        return [entrant.compile(json.dumps(schema)) for schema in marked]

    def own(self, prompts, constraints, **options):
        results = cg.generate(
            self.model, self.tokenizer, prompts, constraints, max_new_tokens=self.budget, **options
        )
        assert results[0].path == "fast", results[0].path_reason
        return [result.token_ids for result in results]

    def stock(self, prompts, compiled, **options):
        inputs = self._inputs(prompts).to(self.model.device)
        static = {"cache_implementation": "static"} if self.model.device.type == "cuda" else {}
        options = {"max_new_tokens": self.budget, **static, **options}
        return self.model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :].tolist()

    def with_processors(self, name, prompts, compiled, **options):
        processors = self.entrants[name].processors(compiled)
        return self.stock(prompts, compiled, logits_processor=processors, **options)

    def with_kwargs(self, prompts, compiled, **options):
        options |= compiled[0].generate_kwargs(self.budget)
        if len(set(compiled)) > 1:
            options["logits_processor"] = [cg.logits_processor(compiled, self.budget)]
        return self.stock(prompts, compiled, **options)

    @torch.no_grad()
    def on_graphs(self, name, prompts, compiled, do_sample=False, top_k=None):
        """A peer at its best: on our passes, and with ids on the host, so masks overlap them."""
        inputs, eos = self._inputs(prompts), self.tokenizer.eos_token_id
        ids, start = inputs["input_ids"], inputs["input_ids"].shape[1]
        processors = self.entrants[name].processors(compiled)
        processors += [TopKLogitsWarper(top_k)] if do_sample else []
        firsts = (start - inputs["attention_mask"].sum(-1)).tolist()
        feeds = [Feed(row, at, at, ids[row, at:].tolist()) for row, at in enumerate(firsts)]
        ended = torch.zeros(len(ids), dtype=torch.bool)
        with closing(loop._passes(self.model)) as passes:
            given = (inputs[key].to(self.model.device) for key in ("input_ids", "attention_mask"))
            logits, places = passes.begin(*given, feeds)
            logits = logits[places]
            while True:
                scores = logits.float()
                for processor in processors:
                    scores = processor(ids, scores)
                new = scores.softmax(-1).multinomial(1)[:, 0] if do_sample else scores.argmax(-1)
                new, slot = new.cpu(), ids.shape[1]
                ids, ended = torch.cat([ids, new[:, None]], dim=1), ended | (new == eos)
                if ended.all() or slot + 1 - start == self.budget:
                    return ids[:, start:].tolist()
                tokens = enumerate(zip(firsts, new.tolist(), strict=True))
                logits, _ = passes.run([Feed(row, at, slot, [one]) for row, (at, one) in tokens])

    def _inputs(self, prompts):
        return self.tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
