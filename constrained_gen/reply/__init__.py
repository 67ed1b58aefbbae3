"""Only for pickles of 0.2, which name `reply.spec`."""
