"""One HTML page that works offline, on which a person checks and corrects values."""
