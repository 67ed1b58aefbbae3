"""Finishing inside `max_new_tokens`."""
