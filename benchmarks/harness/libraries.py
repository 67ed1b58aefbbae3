"""The libraries that are compared. To add one, subclass `Library` and list it below.

Each is used as its own documentation shows, with its default settings.
"""

import json

from transformers import PrefixConstrainedLogitsProcessor

import constrained_gen as cg


class Library:
    """Unconstrained generation. A subclass does its per-tokenizer work in `__init__`."""

    def __init__(self, model, tokenizer):
        self.model = model
        self.tokenizer = tokenizer

    def compile(self, schema):
        """What the library makes of a schema, given as JSON text."""

    def processors(self, compiled):
        """New logits processors for one call, given what `compile` made for each row."""
        return []


class ConstrainedGen(Library):
    def __init__(self, model, tokenizer):
        super().__init__(model, tokenizer)
        cg.choice(["a"], tokenizer, model=model)  # The first constraint reads the vocabulary.

    def compile(self, schema):
        return cg.json_schema(schema, self.tokenizer, model=self.model)

    def processors(self, compiled):
        return [compiled[0].logits_processor() if _one(compiled) else cg.logits_processor(compiled)]


class XGrammar(Library):
    def __init__(self, model, tokenizer):
        import xgrammar
        from xgrammar.contrib.hf import LogitsProcessor

        super().__init__(model, tokenizer)
        self._compiler = xgrammar.GrammarCompiler(xgrammar_vocabulary(tokenizer))
        self._processor = LogitsProcessor

    def compile(self, schema):
        return self._compiler.compile_json_schema(schema)

    def processors(self, compiled):
        return [self._processor(compiled)]


class Outlines(Library):
    def __init__(self, model, tokenizer):
        import outlines
        from outlines.backends.outlines_core import OutlinesCoreBackend, OutlinesCoreLogitsProcessor

        super().__init__(model, tokenizer)
        self._backend = OutlinesCoreBackend(outlines.from_transformers(model, tokenizer))
        self._processor = OutlinesCoreLogitsProcessor

    def compile(self, schema):
        return self._backend.get_json_schema_logits_processor(schema).index

    def processors(self, compiled):
        if _one(compiled):
            return [self._processor(compiled[0], "torch")]
        # A processor holds one schema. It works row by row anyway, and in place.
        rows = [self._processor(index, "torch") for index in compiled]

        def row_by_row(input_ids, scores):
            for row, processor in enumerate(rows):
                processor(input_ids[row : row + 1], scores[row : row + 1])
            return scores

        return [row_by_row]


class FormatEnforcer(Library):
    """Through its core, since its transformers module does not import on transformers 5."""

    def __init__(self, model, tokenizer):
        import lmformatenforcer

        super().__init__(model, tokenizer)
        self._library = lmformatenforcer
        special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        ids = [token for token in range(len(tokenizer)) if token not in special]
        # It wants each token as it reads after another, and whether it starts a word.
        lead = tokenizer.encode("0", add_special_tokens=False)[-1]
        inside = [text[1:] for text in tokenizer.batch_decode([[lead, token] for token in ids])]
        alone = tokenizer.batch_decode([[token] for token in ids])
        self._vocabulary = lmformatenforcer.TokenEnforcerTokenizerData(
            [(token, a, len(a) > len(b)) for token, a, b in zip(ids, inside, alone, strict=True)],
            lambda tokens: tokenizer.decode(tokens).rstrip("\ufffd"),
            tokenizer.eos_token_id,
            use_bitmask=False,
            vocab_size=len(tokenizer),
        )

    def compile(self, schema):
        return self._library.JsonSchemaParser(json.loads(schema))

    def processors(self, compiled):
        enforcers = {id(p): self._library.TokenEnforcer(self._vocabulary, p) for p in compiled}

        def allowed(row, input_ids):
            enforcer = enforcers[id(compiled[row])]
            return enforcer.get_allowed_tokens(input_ids.tolist()).allowed_tokens

        # What `generate` makes of a `prefix_allowed_tokens_fn`.
        return [PrefixConstrainedLogitsProcessor(allowed, num_beams=1)]


def xgrammar_vocabulary(tokenizer):
    import xgrammar

    return xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=len(tokenizer))


def xgrammar_tool_calls(compiler, tools, in_tags=True):
    """Free text with calls of the tools: in Hermes' `<tool_call>` tags, or as bare JSON."""
    import xgrammar

    opening, closing = ("<tool_call>\n", "\n</tool_call>") if in_tags else ("", "")
    items = [
        xgrammar.StructuralTagItem(
            begin=f'{opening}{{"name": "{tool["name"]}", "arguments": ',
            schema=tool["parameters"],
            end="}" + closing,
        )
        for tool in tools
    ]
    return compiler.compile_structural_tag(items, [opening.strip() or '{"name"'])


def _one(compiled):
    return all(entry is compiled[0] for entry in compiled)


BASELINE, OURS = "none", "constrained_gen"
PEERS = {"xgrammar": XGrammar, "outlines": Outlines, "lm-format-enforcer": FormatEnforcer}
LIBRARIES = {BASELINE: Library, OURS: ConstrainedGen, **PEERS}
