"""Every name and import path that release 0.2 documented."""

from importlib import import_module

import pytest

NAMES = {
    "constrained_gen": """AllowedTokens BudgetTooSmall Constraint ConstraintError DeadEnd Incomplete
        LogitsBias OutlinesSampler Result Thinking ToolCall UnsupportedSchema choice clamp doctor
        generate json_schema lark logits_processor rank regex stream tool_call""",
    "constrained_gen.kernels": "guard patch unpatch",
    "constrained_gen.integrations.lmfe": """build_token_enforcer_tokenizer_data
        build_transformers_prefix_allowed_tokens_fn""",
    "constrained_gen.integrations.outlines": """OutlinesSampler beam_search bias_logits greedy
        multinomial""",
    "constrained_gen.integrations.ray": "stage",
}


@pytest.mark.parametrize("path", NAMES)
def test_the_names_import(path):
    if path.endswith(".ray"):
        pytest.importorskip("ray")
    module = import_module(path)
    for name in NAMES[path].split():
        assert name in module.__all__ and callable(getattr(module, name)), name


def test_kernels_is_an_attribute():
    assert callable(import_module("constrained_gen").kernels.guard)


def test_the_members_of_a_constraint():
    members = """accepts explain generate_kwargs logits_processor min_tokens parse
        prefix_allowed_tokens_fn response_format tools"""
    assert set(members.split()) <= set(dir(import_module("constrained_gen").Constraint))
