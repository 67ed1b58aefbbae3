"""How a model writes tool calls.

`probes` has the chat template write some, `learning` reads the format off them and checks it, and
`known` holds those with a name, and those of models whose templates write no calls.
"""

from __future__ import annotations

from constrained_gen.chat.templates import ChatTemplate, remembered
from constrained_gen.chat.tool_formats import known
from constrained_gen.chat.tool_formats.learning import learn
from constrained_gen.chat.tool_formats.probes import call_shape, tools_field
from constrained_gen.errors import ConstraintError
from constrained_gen.schema.replies import CallFormat


def tool_format(template: ChatTemplate, given: str | None) -> str | CallFormat:
    if given is not None:
        if not isinstance(given, str) or given not in known.NAMED or given == "mistral-v11":
            raise ValueError(
                f'format must be "hermes", "llama3", "mistral" or "json"; got {given!r}.'
            )
        return known.mistral_version(template) if given == "mistral" else given
    if found := own_format(template):
        return found
    raise ConstraintError(
        "The chat template takes tools, but how the model calls them cannot be read from it. Pass "
        'format="hermes", "llama3", "mistral" or "json" to have the model use that one.'
    )


@remembered
def own_format(template: ChatTemplate) -> str | CallFormat | None:
    """For a model that has none, "json". None if it has one that cannot be told."""
    if call_shape(template):
        return learn(template)
    return known.by_convention(template) or (None if tools_field(template) else "json")
