"""The `constrained-gen` command."""
