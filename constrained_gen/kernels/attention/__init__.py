"""Attention over our cache."""
