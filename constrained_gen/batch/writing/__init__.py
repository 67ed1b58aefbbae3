"""A job's output, and what lets it resume."""
