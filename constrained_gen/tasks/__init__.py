"""What users ask for. Each task only makes requests and reads events, whichever path runs them."""
