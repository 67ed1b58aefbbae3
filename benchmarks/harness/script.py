"""Making random weights write given documents, and checking that they did."""

import json

import jsonschema
import torch
from transformers import LogitsProcessor

PROMPT_TOKENS = 32


class Script(LogitsProcessor):
    """Adds a large bias to each row's next token, on the device and with no host sync.

    It runs before the constraint, which is free to ban that token.
    """

    def __init__(self, documents, tokenizer, device):
        self.documents = documents
        self._tokenizer = tokenizer
        eos = tokenizer.eos_token_id
        rows = [tokenizer.encode(entry.text, add_special_tokens=False) for entry in documents]
        self.steps = max(map(len, rows)) + 1
        self.tokens = torch.tensor([row + [eos] * (self.steps - len(row)) for row in rows])
        self._targets = self.tokens.to(device)
        self._bias = torch.full((len(rows), 1), 1000.0, device=device)
        generator = torch.Generator().manual_seed(int(self.tokens.sum()))
        shape = (len(rows), PROMPT_TOKENS)
        # From the middle of the vocabulary, since special ids sit at its ends.
        ordinary = torch.randint(tokenizer.vocab_size // 2, shape, generator=generator)
        self.prompts = (ordinary + tokenizer.vocab_size // 4).to(device)

    def __call__(self, input_ids, scores):
        step = min(input_ids.shape[1] - PROMPT_TOKENS, self.steps - 1)
        return scores.scatter_add_(1, self._targets[:, step, None], self._bias)

    def followed(self, generated):
        """How many rows hold their own document's tokens, as far as generation went."""
        steps = min(self.steps, generated.shape[1])
        return int((generated[:, :steps] == self.tokens[:, :steps]).all(dim=1).sum())

    def valid(self, generated):
        """How many rows jsonschema accepts."""
        texts = self._tokenizer.batch_decode(generated, skip_special_tokens=True)
        return sum(map(_is_valid, texts, (entry.schema for entry in self.documents)))


def _is_valid(text, schema):
    try:
        jsonschema.validate(json.loads(text), json.loads(schema))
    except (json.JSONDecodeError, jsonschema.ValidationError):
        return False
    return True
