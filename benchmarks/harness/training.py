"""A model of a real shape that writes invoices by itself, so that no engine has to be steered.

Two layers learn the format. The others keep their random weights, scaled so that they change little
and cost what they would. Values are sampled, never copied from the prompt, so only drafts from the
grammar help.
"""

import json
import random

import torch

from benchmarks.harness.documents import INVOICE as SCHEMA
from benchmarks.harness.documents import invoices, note_length, words
from benchmarks.harness.models import SHAPES, encode, llama_config, with_random_weights
from constrained_gen.chat.building import calling_of
from constrained_gen.chat.messages import instructions

# The prompt's last token says in which form to answer.
_HEADER = "<|reserved_0|>assistant<|reserved_{}|>"
INVOICE, TOOL_CALL, THINKING = 1, 3, 4
TEMPLATE = (
    "{% for m in messages %}<|reserved_0|>{{ m.role }}<|reserved_1|>\n\n{{ m.content }}"
    "<|reserved_2|>{% endfor %}" + _HEADER.format("{{ form | default(1) }}")
)
TOOL, THINKING_TAGS = "save_invoice", ("<|reserved_5|>", "<|reserved_6|>")
_PROMPT_LENGTHS = [16, 30, 60, 120, 300, 900, 1500, 3000]
_FORMS = [*[INVOICE] * 5, TOOL_CALL, TOOL_CALL, THINKING]


def tool(schema):
    return {"name": TOOL, "description": "Saves it.", "parameters": schema}


def answer(rng, form):
    text = next(invoices(rng.random(), note_length(rng))).text
    if form == TOOL_CALL:
        return f'<tool_call>\n{{"name": "{TOOL}", "arguments": {text}}}\n</tool_call>'
    if form == THINKING:
        return json.loads(next(invoices(rng.random(), 4)).text)["note"].join(THINKING_TAGS) + text
    return text


def trained_model(shape, tokenizer, device, steps):
    layers, *sizes = SHAPES[shape]
    settings = {"max_position_embeddings": 16384, "rope_theta": 500_000.0, "bos_token_id": None}
    settings["tie_word_embeddings"] = shape != "llama-8b"
    small = with_random_weights(llama_config((2, *sizes), tokenizer, **settings), device).float()
    optimizer = torch.optim.AdamW(small.parameters(), 0, (0.9, 0.95), weight_decay=0, fused=True)
    rng = random.Random(0)
    pool = encode(tokenizer, words(rng, 20_000))
    # The prompts of tool calls begin with this. A model that has not seen it writes nonsense.
    calling = calling_of([tool(SCHEMA)], "hermes", "required", True)
    listing = encode(tokenizer, instructions(calling, [one.listing() for one in calling.offered]))
    for step in range(steps):
        length = rng.choice(_PROMPT_LENGTHS) if 3 * step > steps else _PROMPT_LENGTHS[0]
        ids, targets = _batch(tokenizer, rng, pool, length, listing if step % 2 else [])
        with torch.autocast(device.type, torch.bfloat16):
            logits = small(ids.to(device), logits_to_keep=targets.shape[1], use_cache=False).logits
        flat = logits.flatten(0, 1).float()
        torch.nn.functional.cross_entropy(flat, targets.flatten().to(device)).backward()
        torch.nn.utils.clip_grad_norm_(small.parameters(), 1)
        rate = 0.8 / max(sizes[0], 2048) * min((step + 1) / 30, 1 - step / steps)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    model = with_random_weights(llama_config((layers, *sizes), tokenizer, **settings), device)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 1e-3
        layer.mlp.down_proj.weight.data *= 1e-3
    model.load_state_dict(small.state_dict(), strict=False)
    return model


def _batch(tokenizer, rng, pool, length, start):
    """Inputs whose prompts are `start`, `length` tokens and the header; and the answers' tokens."""
    forms = _FORMS * 2
    answers = [[*encode(tokenizer, answer(rng, form)), tokenizer.eos_token_id] for form in forms]
    longest = max(map(len, answers))
    targets = torch.tensor([one + [-100] * (longest - len(one)) for one in answers])
    prompts = torch.tensor([rng.choices(pool, k=length) for _ in answers])
    # Other tokens too, so that any prompt will do.
    is_kept = torch.rand(prompts.shape) > rng.random() / 2
    prompts = prompts.where(is_kept, torch.randint(20_000, prompts.shape))
    headers = torch.tensor([encode(tokenizer, _HEADER.format(form)) for form in forms])
    starts = torch.tensor([start] * len(forms), dtype=torch.long)
    return torch.cat([starts, prompts, headers, targets[:, :-1].clamp(min=0)], 1), targets
