"""What the runtime needs to know of a model, and how it runs one."""
