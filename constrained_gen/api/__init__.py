"""The public names; import them from `constrained_gen`."""
