import pytest

from tests.chat.templates import CALLING, templated
from tests.server.serving import serving


@pytest.fixture(scope="session")
def chat_tokenizer():
    return templated(CALLING["hermes"])


@pytest.fixture(scope="session")
def served(chat_tokenizer):
    with serving(chat_tokenizer) as one:
        yield one
