"""vLLM in a process of its own, since it pins other versions of our dependencies.

`Vllm` runs this file with the Python that has vLLM, so it imports nothing of ours. Each request is
a line of JSON with a method of `Worker` and its arguments, and so is each answer.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time
from importlib import metadata


class Vllm:
    """`settings` are the keywords of `vllm.LLM`. Starting takes minutes, and nobody waits here."""

    def __init__(self, python, settings):
        self._process = subprocess.Popen(
            [python, "-P", __file__, json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # so that `close` ends its engine's process too
        )
        self.is_closed, self._version = False, None

    def send(self, method, *arguments):
        if self._version is None:  # its first line, once it has started
            self._version = self.receive()
            print(f"vLLM {self._version} has started.", file=sys.stderr)
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)

    def receive(self, seconds=None):
        """The next answer. After `seconds` without one, it is closed, and this returns None."""
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            return self.close()
        if not (line := self._process.stdout.readline()):
            raise SystemExit("vLLM has failed. Its log is above.")
        return json.loads(line)

    def close(self):
        if not self.is_closed and self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self.is_closed = True


class Worker:
    def __init__(self, settings):
        import vllm

        self._vllm, self._llm = vllm, vllm.LLM(**settings)
        self._backend = settings["structured_outputs_config"]["backend"]

    def takes(self, schemas):
        """vLLM's own check of each schema, which compiles none for the vocabulary."""
        from vllm.v1.structured_output.backend_guidance import validate_guidance_grammar
        from vllm.v1.structured_output.backend_xgrammar import validate_xgrammar_grammar

        check = {"xgrammar": validate_xgrammar_grammar, "guidance": validate_guidance_grammar}

        def takes(schema):
            try:
                check[self._backend](self._params(schema, {}))
            except Exception:  # Each backend refuses a schema in its own way.
                return False
            return True

        return list(map(takes, schemas))

    def run(self, calls, schemas, settings):
        """The seconds that the calls take, and the text and the number of tokens of each row."""
        start, rows = time.perf_counter(), []
        for texts in calls:
            chats = [[{"role": "user", "content": t}] if isinstance(t, str) else t for t in texts]
            listed = schemas if isinstance(schemas, list) else [schemas] * len(texts)
            params = [self._params(schema, settings) for schema in listed]
            rows += (one.outputs[0] for one in self._llm.chat(chats, params, use_tqdm=False))
        return time.perf_counter() - start, [(row.text, len(row.token_ids)) for row in rows]

    def _params(self, schema, settings):
        output = schema and self._vllm.sampling_params.StructuredOutputsParams(json=schema)
        return self._vllm.SamplingParams(structured_outputs=output, **settings)


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout
    worker = Worker(json.loads(sys.argv[1]))
    print(json.dumps(metadata.version("vllm")), file=answers, flush=True)
    for request in sys.stdin:
        method, *arguments = json.loads(request)
        print(json.dumps(getattr(worker, method)(*arguments)), file=answers, flush=True)
