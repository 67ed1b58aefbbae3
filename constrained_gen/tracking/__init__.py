"""From token histories to matchers to masks."""
