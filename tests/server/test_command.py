"""`constrained-gen serve`, in a process of its own."""

import os
import re
import signal
import socket
import subprocess
import sys

import openai
import psutil
import pytest

from constrained_gen.cli.main import main
from tests import toys
from tests.cases import SCHEMA, judge
from tests.server.serving import HELLO, formatted, wait_until


def saved(folder, tokenizer):
    toys.tiny_model(tokenizer).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.extended
def test_it_serves_on_loopback_and_sigterm_lets_requests_end(tmp_path, chat_tokenizer):
    command = [sys.executable, "-m", "constrained_gen", "serve", "--port", "0", "--max-n", "2"]
    command += ["--model", saved(tmp_path, chat_tokenizer), "--max-memory", "20MB"]
    environment = os.environ | {"CONSTRAINED_GEN_API_KEY": "sesame"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", process.stderr.readline())[0]
            client = openai.OpenAI(base_url=url, api_key="sesame", max_retries=0)
            create, options = client.chat.completions.create, {"model": "any", "messages": HELLO}
            reply = create(response_format=formatted(SCHEMA), max_tokens=40, **options)
            judge(SCHEMA, reply.choices[0].message.content)
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="other").models.list()
            with pytest.raises(openai.BadRequestError, match="limit is 2"):
                create(n=3, **options)
            server = psutil.Process(process.pid)
            assert {one.laddr.ip for one in server.net_connections("inet")} == {"127.0.0.1"}
            helpers = server.children()

            bias = {str(chat_tokenizer.convert_tokens_to_ids("Q")): 100}
            stream = create(stream=True, max_tokens=1500, logit_bias=bias, **options)
            chunks = [next(stream)]
            process.send_signal(signal.SIGTERM)
            chunks += stream
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Q" * 1500
            assert process.wait(120) == 0
            assert all(line.startswith("INFO") for line in process.stderr)
            wait_until(lambda: not any(one.is_running() for one in helpers))
        finally:
            process.kill()


def test_a_port_in_use(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model", "unread", "--port", str(taken.getsockname()[1])]) == 1
    assert "another --host or --port" in capsys.readouterr().err


@pytest.mark.parametrize("flag", [["--api-key", ""], ["--max-compile-seconds", "0"]], ids=str)
def test_a_bad_flag_shows_before_the_model_loads(flag, capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--model", "unread", *flag])
    assert flag[0] in capsys.readouterr().err


def test_a_model_without_a_chat_template(tmp_path, tokenizer, capsys):
    assert main(["serve", "--model", saved(tmp_path, tokenizer), "--port", "0"]) == 1
    assert "no chat template" in capsys.readouterr().err
