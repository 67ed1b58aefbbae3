"""The texts that a constraint admits, and how to finish any start of one."""
