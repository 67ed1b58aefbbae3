from pydantic import TypeAdapter


def schema_of(t):
    return TypeAdapter(t).json_schema()
