"""Continuous batching over a paged cache, on the caller's own model.

A step of `Runtime` is: schedule a batch, run it through the model, and accept its tokens.
"""
