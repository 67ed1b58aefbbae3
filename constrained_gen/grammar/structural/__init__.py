"""Replies with more than an answer in them: a thinking block first, or tool calls."""
