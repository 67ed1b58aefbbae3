"""The backend on lm-format-enforcer."""
