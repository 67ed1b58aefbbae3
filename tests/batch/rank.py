"""One rank of a tensor-parallel model, for torchrun: rank.py MODEL FOLDER."""

import json
import os
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import constrained_gen as cg
from tests.batch.jobs import SCHEMA, prompts

BUDGET = 24


def outputs(model, tokenizer):
    constraint = cg.json_schema(SCHEMA, tokenizer, model=model)
    texts, stock = prompts(4), []
    for text in texts:
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        processor = constraint.logits_processor(max_new_tokens=BUDGET)
        output = model.generate(ids, logits_processor=[processor], max_new_tokens=BUDGET)
        stock.append(tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True))

    def ours(**kwargs):
        results = cg.generate(model, tokenizer, texts, constraint, max_new_tokens=BUDGET, **kwargs)
        return [result.text for result in results]

    torch.manual_seed(0)
    return {"stock": stock, "ours": ours(), "sampled": ours(do_sample=True)}


def main(name, folder):
    from transformers.distributed import DistributedConfig

    rank = int(os.environ["RANK"])
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    model = AutoModelForCausalLM.from_pretrained(
        name, distributed_config=DistributedConfig(tp_size=2)
    )
    weight = model.model.layers[0].mlp.up_proj.weight
    shard = weight.to_local() if hasattr(weight, "to_local") else weight
    report = {"rows": len(shard), "outputs": outputs(model, AutoTokenizer.from_pretrained(name))}
    (folder / f"{rank}.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
