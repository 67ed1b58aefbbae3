"""An outside verdict on a JSON text: strict parsing, then jsonschema with formats."""

import json
import lzma
import math

import jsonschema
from jsonschema_specifications import REGISTRY


def read_cases(path):
    """The records of a JSON Lines file with `name`, `schema` and `tests`, compressed or not."""
    with (lzma.open if str(path).endswith(".xz") else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def _object(pairs):
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return dict(pairs)


def _float(text):
    if math.isinf(float(text)):
        raise ValueError(f"{text} overflows")
    return float(text)


def fault(schema, text):
    """Why `text` is invalid; None if it is valid."""
    try:
        value = json.loads(text, object_pairs_hook=_object, parse_float=_float)
    except ValueError as error:
        return f"not JSON: {error}"
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    validator = kind(schema, format_checker=kind.FORMAT_CHECKER, registry=REGISTRY)
    error = next(validator.iter_errors(value), None)
    return None if error is None else f"{error.json_path}: {error.message[:300]}"
