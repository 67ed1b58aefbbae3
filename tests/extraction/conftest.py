import pytest

import constrained_gen as cg
from tests import toys
from tests.chat import templates


@pytest.fixture(scope="module")
def random_llm():
    tokenizer = toys.byte_level()
    tokenizer.chat_template = templates.chatml()
    with cg.LLM(toys.tiny_model(tokenizer), tokenizer) as llm:
        yield llm
