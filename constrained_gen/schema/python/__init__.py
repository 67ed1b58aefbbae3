"""JSON schemas for Python types."""
