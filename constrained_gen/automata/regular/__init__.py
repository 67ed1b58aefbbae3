"""Regular languages: patterns, formats, JSON strings and JSON numbers as terms."""
