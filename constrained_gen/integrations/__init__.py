"""Adapters to other libraries; the only layer that may touch their private API."""
