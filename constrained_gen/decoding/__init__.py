"""Our own forward passes: the fast loop behind `generate`, and ranking."""
