"""Past these, input is refused at once or output is narrowed. docs/json-schema.md has most."""

SCHEMA_BYTES = 5_000_000
SCHEMA_DEPTH = 200  # levels of JSON in the schema itself
ALTERNATIVES = 10_000  # for one value, after `allOf` is multiplied out
SUBSCHEMAS = 50_000  # distinct values in the compiled grammar
SOLVER_STEPS = 1_000_000  # pairs of alternatives that are intersected
REQUIRED_DEPTH = 100  # levels of JSON in the shortest output
DISTINCT = 100  # unique items or undeclared keys that one value can require
PATTERN_LENGTH = 100_000
PATTERN_DEPTH = 320  # sequences, alternations and repeats inside each other
OPTIONAL_PARTS = 300  # in a row in one pattern; the engine's work grows much faster than they do
SHORTEST_OUTPUT = 100_000  # bytes
TOOLS = 10_000
SOURCE_LENGTH = 5_000_000  # characters to quote from
DOCUMENT_BYTES = 100_000_000  # of a file, and of a DOCX's XML; its text has SOURCE_LENGTH at most
DOCUMENT_PAGES = 10_000
QUOTE_MATCH = 4096  # the maxLength of a quote with a pattern, which is tried from every character

REPEAT = 1_000_000  # larger maxima are lowered to this
USUAL_QUOTE_MATCH = 256  # the maxLength of a quote with a pattern, if it has none
DIGITS = 100  # on either side of the decimal point
OUTPUT_DEPTH = 64  # levels of JSON beyond those that the schema requires
