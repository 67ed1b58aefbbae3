"""Small chat templates in the manner of each family, and tokenizers that have their tags."""

import functools
import importlib.util
import re
from pathlib import Path

from transformers import AddedToken

from tests import toys

LISTING = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
TEXT = "{{ v if v is string else v | tojson }}"
QUOTED = """{% macro q(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}
{%- for k, x in v | dictsort %}{{ k }}:{{ q(x) }}{{ ',' if not loop.last }}{% endfor %}}
{%- elif v is sequence %}[{% for x in v %}{{ q(x) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""


def chatml(call="", before="", between="", after="", lead="", head="", prompt=""):
    """In `call`, `c` is a call and `f` its function."""
    calls = (
        f"{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}"
    )
    # Jinja drops a line break after a block.
    calls = calls.replace("\n", "{{ '\\n' }}")
    return (
        f"{head}{LISTING * bool(call)}{{% for m in messages %}}<s>{{{{ m.role }}}}\n"
        f"{{% if m.tool_calls and {bool(call)} %}}{{{{ m.content }}}}{calls}{{% else %}}"
        f"{{% if m.role == 'assistant' %}}{lead}{{% endif %}}{{{{ m.content }}}}{{% endif %}}</s>\n"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<s>assistant\n{prompt}{{% endif %}}"
    )


def each(text, between=""):
    gap = f"{{% if not loop.last %}}{between}{{% endif %}}"
    return f"{{% for k, v in f.arguments | items %}}{text}{gap}{{% endfor %}}"


JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
PARAMETER = f"<parameter={{{{ k }}}}>\n{TEXT}\n</parameter>\n"
TYPED = f'<p name="{{{{ k }}}}" string="{{{{ (v is string) | tojson }}}}">{TEXT}</p>'
CALLING = {
    "hermes": chatml(f"<tool_call>\n{JSON}\n</tool_call>", between="\n"),
    "array": chatml(JSON, "<tool_calls>[", ", ", "]</tool_calls>"),
    "fenced": chatml("<|call|>{{ f.name }}\n```json\n{{ f.arguments + '' }}\n```<|done|>"),
    "name in the id": chatml("<|call|>{{ c.id }}<|args|>{{ f.arguments | tojson }}<|done|>"),
    "numbered": chatml(
        '{"n": "{{ loop.index0 }}", "tool": "{{ f.name }}", "with": {{ f.arguments | tojson }}}',
        "<|act|>[\n",
        ",\n",
        "\n]<|done|>",
    ),
    "xml": chatml(
        f"<tool_call>\n<function={{{{ f.name }}}}>\n{each(PARAMETER)}</function>\n</tool_call>",
        between="\n",
    ),
    "typed xml": chatml(f'<invoke name="{{{{ f.name }}}}">{each(TYPED)}</invoke>', "<calls>"),
    "key and value": chatml(
        "<tool_call>{{ f.name }}"
        + each(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{TEXT}</arg_value>")
        + "</tool_call>"
    ),
    "python": chatml(
        "{{ f.name }}(" + each("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")",
        "<|call|>[",
        ", ",
        "]<|done|>",
    ),
    "quoting": chatml("<|call|>call:{{ f.name }}{{ q(f.arguments) }}<|done|>", head=QUOTED),
}
CHANNELS = (
    LISTING + "{% for m in messages %}<|start|>{{ m.role }}{% if m.thinking %}<|channel|>analysis"
    "<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}{% if m.tool_calls %}"
    "{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}<|channel|>commentary json"
    "<|message|>{{ f.arguments | tojson }}<|call|>{% elif m.role == 'assistant' %}<|channel|>final"
    "<|message|>{{ m.content }}</s>{% else %}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_TAG = re.compile(r"<\|[^<>\s]+>|<[\w/]+\|>|<\uff5c[^<>\s]+\uff5c>|</?(?:tool_call|think|arg_\w+)>")


@functools.cache
def templated(template, kind="special", family="byte_level"):
    """`kind`: whether its tags are "special" tokens, "added" ones or "plain" text."""
    tokenizer = toys.FAMILIES[family]()
    if family == "byte_level":
        tokenizer.add_tokens([">\n", "\n</", ")]", "'),", '"}', "}<", "a\n", "],", "=1", '","'])
    if kind != "plain":
        tags = [AddedToken(tag, normalized=False) for tag in sorted({*_TAG.findall(template)})]
        tokenizer.add_tokens(tags, special_tokens=kind == "special")
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.chat_template = template
    return tokenizer


def from_trl():
    """Real templates by name, if that package is installed. They are read, and it is not run."""
    spec = importlib.util.find_spec("trl")
    paths = Path(spec.origin).parent.glob("chat_templates/*.jinja") if spec else []
    return {path.stem: path.read_text() for path in sorted(paths) if "_training" not in path.stem}
