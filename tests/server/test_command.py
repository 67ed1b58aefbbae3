"""`constrained-gen serve`, in a process of its own."""

import contextlib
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
from tests.server import windows
from tests.server.serving import HELLO, SLOW, connected, formatted, has_ended, wait_until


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


@pytest.mark.extended
@pytest.mark.parametrize("signals", [1, 2])
def test_no_client_blocks_the_shutdown(tmp_path, chat_tokenizer, signals):
    """One signal is enough for a half-sent body, and two for a request that runs."""
    code = "from constrained_gen.server import limits; limits.SENDING_PAUSE = limits.READING_PAUSE"
    code += " = 1000; import sys; from constrained_gen.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "serve", "--port", "0", "--max-compile-seconds", "1000"]
    command += ["--model", saved(tmp_path, chat_tokenizer), "--max-memory", "20MB"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = (re.search(r"http://127\.0\.0\.1:\d+/v1", line) for line in process.stderr)
            client = openai.OpenAI(base_url=next(filter(None, lines))[0], api_key="none")
            body = {"messages": HELLO, "response_format": formatted(SLOW)}
            with connected(client, body, sent=5 if signals == 1 else None) as connection:
                assert client.models.list().data
                wait_until(lambda: len(psutil.Process(process.pid).children(True)) == signals)
                process.send_signal(signal.SIGTERM)
                if signals == 2:
                    next(line for line in process.stderr if "Shutting down" in line)
                    process.send_signal(signal.SIGTERM)
                assert process.wait(120) == 0
                with contextlib.suppress(ConnectionResetError):
                    assert connection.recv(1) == b""
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


@pytest.mark.extended
@pytest.mark.parametrize("end", ["ctrl-c", "kill"])
def test_it_serves_on_simulated_windows(tmp_path, chat_tokenizer, end):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import sys; from constrained_gen.cli.main import main; print('main', flush=True); "
        "sys.exit(main())"
    )
    command = [sys.executable, script, "serve", "--port", "0", "--max-compile-seconds", "0.5"]
    command += ["--model", saved(tmp_path, chat_tokenizer), "--max-memory", "20MB"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=windows.ENVIRONMENT, start_new_session=True, **pipes) as run:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", run.stderr.readline())[0]
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)

            def create(schema, **more):
                options = {"model": "any", "messages": HELLO, "max_tokens": 40} | more
                return client.chat.completions.create(response_format=formatted(schema), **options)

            judge(SCHEMA, create(SCHEMA).choices[0].message.content)
            server = psutil.Process(run.pid)
            first = server.children(recursive=True)
            assert len(first) == 4  # two workers, each with its launcher
            with pytest.raises(openai.BadRequestError, match=r"limit of 0\.5 s"):
                create(SLOW)
            wait_until(lambda: sum(map(has_ended, first)) == 2)
            judge(SCHEMA, create(SCHEMA | {"title": "new"}).choices[0].message.content)

            helpers = server.children(recursive=True)
            if end == "kill":
                run.kill()
            else:
                assert run.pid not in {os.getpgid(one.pid) for one in helpers}
                os.killpg(run.pid, signal.SIGINT)
                assert run.wait(120) == 130
                assert all(line.startswith("INFO") for line in run.stderr)
            wait_until(lambda: all(map(has_ended, helpers)))
            assert run.stdout.read().split().count("main") == 1
        finally:
            run.kill()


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
