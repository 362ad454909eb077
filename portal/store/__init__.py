"""Long-term memory that a client's threads share."""
