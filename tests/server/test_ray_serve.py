"""The Ray Serve example of docs/server.md, on a Ray that stays on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from constrained_gen.integrations.ray import connected
from constrained_gen.server import create_app
from tests.batch.test_ray import addresses, private_folders, titled  # noqa: F401
from tests.cases import SCHEMA, judge
from tests.server.serving import Served, example, formatted, joined
from tests.server.test_command import saved

pytestmark = pytest.mark.cluster


def create_app_on_loopback(llm):
    """In a replica, which is about to listen on all interfaces. Ray has no setting for that."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
    return create_app(llm)


def test_the_example(tmp_path, chat_tokenizer, monkeypatch):
    # Ray's minimal agent is enough. On a busy machine, the full one starts too late for the node.
    monkeypatch.setattr("ray._private.utils.get_dashboard_dependency_error", ImportError)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with connected("local", 2):
        from ray import serve

        # The class is copied as it is defined, so the names are replaced before that.
        ours = {"MODEL": saved(tmp_path, chat_tokenizer), "create_app": create_app_on_loopback}
        names = {"__name__": "example", "ours": ours}
        exec(example("ray").replace("def build", "globals().update(ours)\ndef build"), names)
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        try:
            serve.run(names["app"])
            served = Served(None, url=f"http://127.0.0.1:{port}/v1")
            options = {"response_format": formatted(SCHEMA)}
            with ThreadPoolExecutor(8) as pool:
                choices = list(pool.map(lambda n: served.choice(seed=n, **options), range(8)))
            for choice in choices:
                judge(SCHEMA, choice.message.content)
            assert joined(served.chunks(**options)) == choices[0].message.content

            ourselves = psutil.Process()
            assert len(titled(ourselves, "ServeReplica")) == 2
            used = list(addresses([ourselves, *titled(ourselves, "")]))
            assert used and all(address.is_loopback for address in used)
            assert not titled(ourselves, "dashboard.py")  # the one that probes metadata services
        finally:
            serve.shutdown()
