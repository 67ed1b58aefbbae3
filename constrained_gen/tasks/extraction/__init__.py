"""`extract`: the model finds each value, code converts it, and a long text is read in parts."""
