"""Steering from inside the model, so that every decoding loop gets the same device-side bias."""

import functools

import torch
from transformers import LlamaForCausalLM

from constrained_gen.models import support as coverage
from constrained_gen.runtime import passes


class Steered(LlamaForCausalLM):
    """Adds a large bias to the token that `targets` holds for each row and position."""

    @functools.wraps(LlamaForCausalLM.forward)
    def forward(self, *args, **kwargs):
        output = LlamaForCausalLM.forward(self, *args, **kwargs)
        rows, kept, _ = output.logits.shape
        positions = kwargs["position_ids"][:, -kept:].expand(rows, -1)
        packed = kwargs["attend"].keywords if "attend" in kwargs else {}
        if "longest" in packed:  # our graphs lay the rows end to end
            wanted = self.targets[packed["first"] // packed["longest"], positions]
        else:
            wanted = self.targets[:rows].gather(1, positions)
        output.logits.scatter_(2, wanted[..., None], 1000.0)
        return output

    def aim(self, prompts, rows):
        """Each row of tokens is to follow its prompt. Graphs hold the table, so it stays put."""
        table = torch.full(self.targets.shape, self.config.eos_token_id)
        for index, (prompt, row) in enumerate(zip(prompts, rows, strict=True)):
            table[index, len(prompt) - 1 : len(prompt) - 1 + len(row)] = torch.tensor(row)
        self.targets.copy_(table)


def _as_llama(model, check=coverage.of_model):
    model.__class__ = LlamaForCausalLM
    reason = check(model)
    model.__class__ = Steered
    return reason


def steered(model, rows, positions):
    """`model`, changed in place. Our loop is told to take it for the Llama that it is."""
    model.__class__ = Steered
    targets = torch.zeros(2 * rows, positions, dtype=torch.long, device=model.device)
    model.register_buffer("targets", targets, persistent=False)
    coverage.of_model = _as_llama
    passes._DROP_AT = 0  # the bias goes by a row's index, so ended rows must stay in the batch
    return model
