import pytest

from constrained_gen.api.executor import Executor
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
    real = Executor.prepare

    def install(hook, with_probes=False):
        def prepare(executor, prompts, *args, **kwargs):
            if prompts != ["Hello"] or with_probes:
                hook(prompts)
            return real(executor, prompts, *args, **kwargs)

        monkeypatch.setattr(Executor, "prepare", prepare)

    return install
