"""Regular, context-free and JSON languages over bytes, and their shortest endings."""
