"""From messages to token ids, and what chat templates tell of a model."""
