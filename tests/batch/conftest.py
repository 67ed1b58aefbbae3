import pytest

from constrained_gen.engine.engine import Engine
from tests.batch.jobs import Job


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory, model, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def job(tmp_path, saved_model):
    return Job(tmp_path, saved_model)


@pytest.fixture
def before_generate(monkeypatch):
    """Installs a function that sees each window's prompts first, and may raise."""
    real = Engine.generate

    def install(hook, with_probes=False):
        def generate(engine, requests, options):
            prompts = [request.prompt for request in requests]
            if prompts != ["Hello"] or with_probes:
                hook(prompts)
            return real(engine, requests, options)

        monkeypatch.setattr(Engine, "generate", generate)

    return install
