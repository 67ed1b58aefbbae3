"""Makes random weights write given tokens. The one file that knows the runtime's internals.

The bias is applied inside the model, so every decoding loop gets the same one, with no host sync.
"""

import functools
from contextlib import closing, contextmanager
from unittest.mock import patch

import torch
from transformers import LlamaForCausalLM, TopKLogitsWarper

from benchmarks.harness.clocks import timed
from constrained_gen.models import support
from constrained_gen.runtime import graphs, loop, passes


class Steered(LlamaForCausalLM):
    """Gives a large logit to the token that `targets` holds for each row and position."""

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

    def set_targets(self, prompts, rows):
        """Each row of tokens is to follow its prompt. Graphs hold the table, so it stays put."""
        table = torch.full(self.targets.shape, self.config.eos_token_id)
        for index, (prompt, row) in enumerate(zip(prompts, rows, strict=True)):
            table[index, len(prompt) - 1 : len(prompt) - 1 + len(row)] = torch.tensor(row)
        self.targets.copy_(table)


def _as_llama(model, check=support.of_model):
    model.__class__ = LlamaForCausalLM
    reason = check(model)
    model.__class__ = Steered
    return reason


@contextmanager
def steered(model, rows, positions):
    """`model`, changed in place. Meanwhile the runtime takes it for the Llama that it is."""
    model.__class__ = Steered
    targets = torch.zeros(2 * rows, positions, dtype=torch.long, device=model.device)
    model.register_buffer("targets", targets, persistent=False)
    # The bias goes by a row's index, so ended rows must stay in the batch.
    with patch.object(support, "of_model", _as_llama), patch.object(passes, "_DROP_AT", 0):
        yield model


@contextmanager
def timed_passes(device):
    """A list that gains the seconds of each of the runtime's passes after the prefill."""
    runner = graphs.GraphPasses if device.type == "cuda" else passes.EagerPasses
    seconds, run = [], runner.run

    def timed_run(*given):
        logits, spent = timed(device, functools.partial(run, *given))
        seconds.append(spent)
        return logits

    with patch.object(runner, "run", timed_run):
        yield seconds


@torch.no_grad()
def decode_on_graphs(model, inputs, processors, max_new_tokens, do_sample=False, top_k=None):
    """A peer at its best: on our passes, and with ids on the host, so masks overlap them."""
    ids, start = inputs["input_ids"], inputs["input_ids"].shape[1]
    processors = [*processors, TopKLogitsWarper(top_k)] if do_sample else processors
    firsts = (start - inputs["attention_mask"].sum(-1)).tolist()
    feeds = [passes.Feed(row, at, at, ids[row, at:].tolist()) for row, at in enumerate(firsts)]
    ended = torch.zeros(len(ids), dtype=torch.bool)
    with closing(loop._passes(model)) as runner:
        given = (inputs[key].to(model.device) for key in ("input_ids", "attention_mask"))
        logits, places = runner.begin(*given, feeds)
        logits = logits[places]
        while True:
            scores = logits.float()
            for processor in processors:
                scores = processor(ids, scores)
            new = scores.softmax(-1).multinomial(1)[:, 0] if do_sample else scores.argmax(-1)
            new, slot = new.cpu(), ids.shape[1]
            ids = torch.cat([ids, new[:, None]], dim=1)
            ended |= new == model.config.eos_token_id
            if ended.all() or slot + 1 - start == max_new_tokens:
                return ids[:, start:].tolist()
            tokens = enumerate(zip(firsts, new.tolist(), strict=True))
            logits, _ = runner.run([passes.Feed(row, at, slot, [one]) for row, (at, one) in tokens])
