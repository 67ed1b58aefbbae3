"""A paged cache, and attention over it for the packed tokens of many sequences."""
