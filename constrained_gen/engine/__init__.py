"""Requests in, events out, on our runtime or in stock `generate`.

`options` parses a call's keywords, and `Engine` takes `Request`s with those options. It encodes
them, chooses `runtime_path` or `stock_path`, and reports the outputs of either as `events`.
"""
