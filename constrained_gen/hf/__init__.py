"""All that exists for stock `generate`."""
