"""What a constraint means, with no knowledge of tokens or torch."""
