"""Schemas and grammars that are hard on a grammar engine."""

import random
import string

import constrained_gen as cg

STRING = {"type": "string"}
MOST_UNIQUE_ITEMS = 100  # a schema that requires more is refused at once
EXPRESSIONS = """
start: e
e: t (("+" | "*") t)*
t: /[0-9]+/ | "(" e ")"
"""


def array(items, count, **more):
    return {"type": "array", "items": items, "minItems": count, "maxItems": count, **more}


def open_record(**properties):
    """An object that requires these keys, and allows others."""
    return {"type": "object", "properties": properties, "required": list(properties)}


def words(count):
    rng = random.Random(count)
    return ["".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(count)]


def integers(most):
    return {"type": "integer", "minimum": 1, "maximum": most}


def banning(count):
    return f"(?!.*({'|'.join(words(count))}))"


def unique_integers(n):
    count = min(50 * n, MOST_UNIQUE_ITEMS)
    return cg.json_schema, array(integers(count), count, uniqueItems=True), 500 * n


def multiples(n):
    return cg.json_schema, array(integers(10**6) | {"multipleOf": 7}, 40 * n), 500 * n


def prices(n):
    price = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1, "multipleOf": 0.01}
    return cg.json_schema, array(price, 20 * n), 500 * n


def contains_number(n):
    return cg.json_schema, array(integers(10**6), 40 * n, contains={"minimum": 999_000}), 500 * n


def contains_string(n):
    items = {"type": "string", "maxLength": 60}
    return cg.json_schema, array(items, 15 * n, contains={"const": "x"}), 500 * n


def lookahead_in_schema(n):
    schema = {"type": "string", "minLength": 200 * n, "pattern": f"^{banning(200)}.*$"}
    return cg.json_schema, schema, 200 * n


# By name, for a scale: the builder, its source, and the budget.
GENERATED = {
    "unique integers": unique_integers,
    "multipleOf 7": multiples,
    "multipleOf 0.01": prices,
    "contains, numbers": contains_number,
    "contains, strings": contains_string,
    "Lark expressions": lambda n: (cg.lark, EXPRESSIONS, 200 * n),
    "negative lookahead, schema": lookahead_in_schema,
    "negative lookahead, regex": lambda n: (cg.regex, f"{banning(200)}.{{20,{200 * n}}}", 200 * n),
}


WORDS = 'start: item+\nitem: word+ ","?\nword: /[a-zA-Z ]/+'
EMPHASIS = """
start: inline+
inline: TEXT | "**" inline+ "**" | "*" inline+ "*" | "_" inline+ "_"
TEXT: /[^*_]+/
"""
# By name: the builder, the grammar, and a regex that its texts match. Lark is too slow a judge.
AMBIGUOUS = {
    "words": (cg.lark, WORDS, "([a-zA-Z ]++,?)++"),
    "words, llguidance's dialect": (cg.lark, "%llguidance {}\n" + WORDS, "([a-zA-Z ]++,?)++"),
    "pairs": (cg.lark, "start: s\ns: s s | /[a-z ]/", "[a-z ]+"),
    "pairs, GBNF": (cg.gbnf, "root ::= root root | [a-z ]", "[a-z ]+"),
    "sums": (
        cg.lark,
        'start: e\ne: e "+" e | e "*" e | "-" e | "(" e ")" | /[0-9]+/\n%ignore " "',
        r"(?<t>[- ]*+(\d++|\((?R)\)) *+)([+*](?&t))*+",
    ),
    "whitespace": (
        cg.lark,
        'start: (ws word ws)+\nws: " "*\nword: /[a-zA-Z]/+\n%ignore " "',
        " *[a-zA-Z][a-zA-Z ]*",
    ),
    "paragraphs": (
        cg.lark,
        'start: (sentence+ "\\n"*)+\nsentence: (word " "?)+ /[.!?]/?\nword: /\\w/+ | word "-" word',
        r"[-\w\p{N} .!?\n]+",
    ),
    "CSV": (
        cg.lark,
        'start: (cell ("," cell)* "\\n"?)+\ncell: /[^,\\n]/* | "\\"" /[^"]/* "\\""',
        "(?s).*",
    ),
    "counted repeats, GBNF": (
        cg.gbnf,
        'root ::= (word{1,30} "."?){1,500}\nword ::= [a-zA-Z]{1,12} " "?',
        r"([a-zA-Z]++ ?\.?)++",
    ),
    "words in brackets, GBNF": (
        cg.gbnf,
        'root ::= item+\nitem ::= word+ ","? | "(" item* ")"\nword ::= [a-zA-Z ]+',
        r"([a-zA-Z ]++,?|\((?R)?\))++",
    ),
    "nested emphasis": (cg.lark, EMPHASIS, "(?s).+"),
}
TOO_AMBIGUOUS = {
    "too ambiguous, brackets": 'start: s\ns: "a" s "a" | "b" s "b" | "b" s "ab" | s s | "a"',
    "too ambiguous, letters": "start: s\ns: /[a-m ]/ s /[a-z]/ | /[h-z]/ s /[a-t]/ | s s | /[a-z]/",
}


def optional_literals(count, tokenizer):
    try:
        cg.lark("start: " + " ".join(f'"{word}"?' for word in words(count)), tokenizer)
    except cg.ConstraintError:
        return "refused"
    return "compiled"


def optional_keys(count, tokenizer):
    schema = {"type": "object", "properties": dict.fromkeys(words(count), STRING)}
    return f"min_tokens={cg.json_schema(schema, tokenizer).min_tokens}"


# By name: a function of a scale and a tokenizer that compiles, and says how it went.
COMPILED = {
    "Lark, 1,500 optional literals": lambda n, tokenizer: optional_literals(1500 * n, tokenizer),
    "min_tokens, 300 optional keys": lambda n, tokenizer: optional_keys(300 * n, tokenizer),
}


def four_fields(text):
    return open_record(
        name=text, age={"type": "integer"}, city=text, tags={"type": "array", "items": text}
    )


CLOSED = {"additionalProperties": False}
# By name: the schema of a batch that runs into its budget.
BATCHED = {
    "budget": four_fields(STRING) | CLOSED,
    "budget, string lengths": four_fields(STRING | {"minLength": 3, "maxLength": 5000}) | CLOSED,
    "budget, free keys": four_fields(STRING),
}
