"""Past these, input is refused at once or output is narrowed. docs/limits.md lists them."""

SCHEMA_BYTES = 5_000_000
SCHEMA_DEPTH = 200  # levels of JSON in the schema itself
ALTERNATIVES = 10_000  # for one value, after `allOf` is multiplied out
SUBSCHEMAS = 50_000  # distinct values in the compiled grammar
SOLVER_STEPS = 1_000_000  # pairs of alternatives that are intersected
REQUIRED_DEPTH = 100  # levels of JSON in the shortest output
PATTERN_LENGTH = 100_000
SHORTEST_OUTPUT = 100_000  # bytes

REPEAT = 1_000_000  # larger maxima are lowered to this
DIGITS = 100  # on either side of the decimal point
OUTPUT_DEPTH = 64  # levels of JSON beyond those that the schema requires
