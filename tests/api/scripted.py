"""A chat model that has given replies in mind, and loses its way once a mask leads it off them."""

import functools

import torch
from transformers import LlamaForCausalLM

import constrained_gen as cg
from constrained_gen.vocabulary import Vocabulary
from tests import toys
from tests.chat import templates

TURN = b"assistant\n"
LOST = {b'"': 5, b"}": 4, b"]": 4, b"1": 3, b"0": 2, b"-": 2}


class Scripted(LlamaForCausalLM):
    @functools.wraps(LlamaForCausalLM.forward)
    def forward(self, input_ids, attention_mask=None, logits_to_keep=0, **kwargs):
        output = LlamaForCausalLM.forward(self, input_ids, use_cache=False)
        output.logits = output.logits[:, -logits_to_keep:] * 0
        length = input_ids.shape[1]
        for row, ids in zip(output.logits, input_ids.tolist(), strict=True):
            for logits, end in zip(row, range(length - len(row) + 1, length + 1), strict=True):
                self._score(logits, b"".join(self.pieces[token] for token in ids[:end]))
        return output

    def _score(self, logits, text):
        prompt, _, begun = text.rpartition(TURN)
        replies = self.script(prompt.decode(errors="ignore"))
        replies = {replies: 1} if isinstance(replies, str) else replies
        shares = torch.full_like(logits, 1e-9)
        for piece, weight in LOST.items():
            shares[self.pieces.index(piece)] *= 1 + weight
        rest = ((one.encode(), share) for one, share in replies.items())
        going_on = [(one[len(begun) :], share) for one, share in rest if one.startswith(begun)]
        # In a reply that has gone astray, it takes up the thread at the next key.
        tail = begun[begun.rfind(b'", ') :] if b'", ' in begun else b"\0"
        again = [(one.encode().partition(tail)[2], 1) for one in replies if tail in one.encode()]
        for rest, share in going_on or again:
            shares[self.pieces.index(rest[:1]) if rest else self.config.eos_token_id] += share
        logits += shares.log()


def scripted(script, context=4096):
    """`script` is a reply, replies with their weights, or a function from the prompt to either."""
    tokenizer = toys.byte_level(size=258)
    tokenizer.chat_template = templates.chatml()
    model = toys.tiny_model(tokenizer)
    model.__class__, model.config.max_position_embeddings = Scripted, context
    model.script = script if callable(script) else lambda prompt: script
    model.pieces = list(Vocabulary.of(tokenizer).tokens)
    model.generation_config.use_cache = False
    return cg.LLM(model, tokenizer)
