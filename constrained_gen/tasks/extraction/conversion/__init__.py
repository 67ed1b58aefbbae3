"""From a value as a text has it to JSON, and from a value to its places in the text."""
