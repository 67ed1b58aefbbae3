"""Makes random weights write given tokens. The one file that knows the runtime's internals.

Every path gets the same bias on the device, with no host sync: stock `generate` inside the model,
and our runtime on the logits of each pass, which costs it one more copy and one more kernel.
"""

import functools
from contextlib import contextmanager
from unittest.mock import patch

import torch
from transformers import LlamaForCausalLM

from benchmarks.harness.clocks import timed
from constrained_gen.kernels.placement import to_device
from constrained_gen.runtime import runtime
from constrained_gen.runtime.model_runner import ModelRunner

BIAS = 1000.0


class Steered(LlamaForCausalLM):
    """Gives a large logit to the token that `targets` holds for each row and position."""

    @functools.wraps(LlamaForCausalLM.forward)
    def forward(self, *args, **kwargs):
        output = LlamaForCausalLM.forward(self, *args, **kwargs)
        # Our runtime gives its head no positions, and its check of a model keeps all logits.
        if kwargs.get("position_ids") is not None and kwargs.get("logits_to_keep"):
            rows, kept, _ = output.logits.shape
            positions = kwargs["position_ids"][:, -kept:].expand(rows, -1)
            output.logits.scatter_(2, self.table[0][:rows].gather(1, positions)[..., None], BIAS)
        return output

    def set_targets(self, prompts, rows):
        """Each row of tokens is to follow its prompt. Graphs hold the table, so it stays put."""
        self.targets[:] = rows
        table = torch.full(self.table[0].shape, self.config.eos_token_id)
        for index, (prompt, row) in enumerate(zip(prompts, rows, strict=True)):
            table[index, len(prompt) - 1 : len(prompt) - 1 + len(row)] = torch.tensor(row)
        self.table[0].copy_(table)


@contextmanager
def steered(model, rows, positions):
    """`model`, changed in place, and our runtime with it."""
    model.__class__ = Steered
    # Not a buffer, whose every change would count as new weights.
    model.table = [torch.zeros(rows, positions, dtype=torch.long, device=model.device)]
    torch._dynamo.mark_static_address(model.table[0])
    model.targets = []
    with steered_runtime(model.targets):
        yield model


def steered_runtime(targets):
    """Output number n of each call follows `targets[n]`, a list of tokens that ends in EOS."""

    def steer(logits, rows):
        wanted = []
        for row in rows:
            sequence = row.sequence
            start = row.position + 1 - sequence.prompt_length
            wanted += targets[sequence.number][start : start + row.count]
            while len(wanted) < row.offset + row.count:  # a draft may run past the end
                wanted.append(targets[sequence.number][-1])
        logits.scatter_(1, to_device(wanted, logits.device)[:, None], BIAS)

    return _before_sampling(steer)


def masked_by_xgrammar(grammars, width):
    """The peer at its best: in our runtime, with its masks made in parallel during the pass."""
    import xgrammar

    matchers = [xgrammar.GrammarMatcher(grammar) for grammar in grammars]
    batch = xgrammar.BatchGrammarMatcher(max_threads=min(8, torch.get_num_threads()))

    def mask(logits, rows):
        own = [matchers[row.sequence.number] for row in rows]
        for matcher, row in zip(own, rows, strict=True):
            if row.position >= row.sequence.prompt_length:
                matcher.accept_token(row.sequence.tokens[-1])
        shape = xgrammar.get_bitmask_shape(len(rows), width)
        bitmask = torch.empty(shape, dtype=torch.int32, pin_memory=logits.is_cuda)
        if len(own) < 4:
            for index, matcher in enumerate(own):
                matcher.fill_next_token_bitmask(bitmask, index)
        else:
            batch.batch_fill_next_token_bitmask(own, bitmask)
        xgrammar.apply_token_bitmask_inplace(logits, bitmask.to(logits.device, non_blocking=True))

    return _before_sampling(mask)


def without_drafts():
    return patch.object(runtime.Runtime, "_new_proposer", lambda self: None)


@contextmanager
def timed_passes(device):
    """A list that gains the seconds of each of the runtime's passes."""
    seconds, forward = [], ModelRunner.forward

    def timed_forward(*given):
        logits, spent = timed(device, functools.partial(forward, *given))
        seconds.append(spent)
        return logits

    with patch.object(ModelRunner, "forward", timed_forward):
        yield seconds


def _before_sampling(edit):
    verifier = runtime.DraftVerifier

    def edited(logits, rows, *more):
        edit(logits, rows)
        return verifier(logits, rows, *more)

    return patch.object(runtime, "DraftVerifier", edited)
