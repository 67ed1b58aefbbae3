import json
import os
import subprocess
import sys

import jsonschema
import pytest

from tests import toys
from tests.batch import rank
from tests.batch.jobs import SCHEMA

pytestmark = pytest.mark.cluster


def test_two_ranks_agree_with_each_other_and_with_one_process(tokenizer, tmp_path, pytestconfig):
    model = toys.tiny_model(tokenizer, width=512)  # the head is split too, so its width is even
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    # torch's TCP store listens on every interface, so the ranks meet through files.
    options = ["--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    options += ["--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path / 'rendezvous'}"]
    environment = {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    script = ["-m", rank.__name__, tmp_path / "model", tmp_path]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *script]
    with subprocess.Popen(command, env=os.environ | environment, cwd=pytestconfig.rootpath) as run:
        try:
            assert run.wait(timeout=600) == 0
        finally:
            run.terminate()  # unlike a kill, this lets torchrun end its ranks

    first, second = (json.loads((tmp_path / f"{number}.json").read_text()) for number in range(2))
    assert first == second
    assert first["rows"] == model.config.intermediate_size // 2
    # One process may take another decoding loop, which draws its samples differently.
    alone = rank.outputs(model, tokenizer)
    assert first["outputs"]["stock"] == first["outputs"]["ours"] == alone["stock"]
    for texts in first["outputs"].values():
        assert len(set(texts)) > 1
        for text in texts:
            jsonschema.validate(json.loads(text), SCHEMA)
