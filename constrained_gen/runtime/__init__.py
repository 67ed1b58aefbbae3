"""Our own decoding."""
