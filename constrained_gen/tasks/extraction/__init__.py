"""`extract`: its prompts, the first answer and its revision, and bare choices."""
