import pytest

from constrained_gen.batch import worker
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
    """Installs a function that sees each batch's prompts first, and may raise."""
    real = worker.generate

    def install(hook):
        def generate(model, tokenizer, prompts, *args, **kwargs):
            hook(prompts)
            return real(model, tokenizer, prompts, *args, **kwargs)

        monkeypatch.setattr(worker, "generate", generate)

    return install
