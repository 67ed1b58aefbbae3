"""Random schemas and values over a small universe, so that keywords collide often."""

from hypothesis import strategies as st

NAMES = st.sampled_from(["a", "b", "ab", "é", ""])
NUMBERS = st.sampled_from([-2, -1, 0, 1, 2, 3, 10, -0.5, 0.25, 1.5])
TEXTS = st.sampled_from(["", "a", "b", "ab", "1", '"', "é", "a\n", "2024-02-29"])
PATTERNS = st.sampled_from(["^a", "b$", "^[ab]$", r"\d", r"^\W*$", "^.{2}$", '^[^"]*$'])
SIZES = st.integers(0, 3)
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])

VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=4,
)

_PLAIN = {
    "type": TYPES | st.lists(TYPES, min_size=1, max_size=3, unique=True),
    "const": VALUES,
    "enum": st.lists(VALUES, min_size=1, max_size=3),
    "multipleOf": st.sampled_from([1, 2, 3, 0.5, 0.1]),
    "pattern": PATTERNS,
    "required": st.lists(NAMES, max_size=2, unique=True),
    "uniqueItems": st.just(True),
    "dependentRequired": st.dictionaries(NAMES, st.lists(NAMES, max_size=1), max_size=2),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], NUMBERS),
    **{f"{end}{what}": SIZES for end in ("min", "max") for what in ("Length", "Items")},
    **{f"{end}{what}": SIZES for end in ("min", "max") for what in ("Properties", "Contains")},
}
_OF_ONE = ["not", "if", "then", "else", "items", "contains", "propertyNames"]
_OF_ONE += ["additionalProperties", "unevaluatedProperties", "unevaluatedItems"]
_INTO_VALUES = {"items", "additionalProperties", "properties", "prefixItems"}

# Keywords that act on one type, and so are worth drawing together.
_THEMES = {
    "array": "items prefixItems contains minContains maxContains minItems maxItems uniqueItems "
    "unevaluatedItems",
    "object": "properties patternProperties additionalProperties required propertyNames "
    "minProperties maxProperties dependentRequired dependentSchemas unevaluatedProperties",
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "string": "minLength maxLength pattern",
}
_ANYWHERE = ["type", "const", "enum", "not", "if", "allOf", "anyOf", "oneOf"]


@st.composite
def schemas(draw, depth=2, theme=None):
    theme = theme or draw(st.sampled_from(list(_THEMES)))
    own = _THEMES[theme].split()
    pool = [name for name in own * 2 + _ANYWHERE if depth or name in _PLAIN]
    names = draw(st.lists(st.sampled_from(pool), max_size=4, unique=True))
    schema = {"type": theme} if draw(st.booleans()) else {}
    for name in names + ["then", "else"] * ("if" in names):
        inner = st.booleans() | schemas(depth - 1, None if name in own else theme)
        if name in _INTO_VALUES:
            inner |= st.just({"$ref": "#"})
        if name in _PLAIN:
            schema[name] = draw(_PLAIN[name])
        elif name in _OF_ONE:
            schema[name] = draw(inner)
        elif name in ("properties", "dependentSchemas", "patternProperties"):
            keys = PATTERNS if name == "patternProperties" else NAMES
            schema[name] = draw(st.dictionaries(keys, inner, max_size=2))
        else:
            schema[name] = draw(st.lists(inner, min_size=1, max_size=3))
    return schema
