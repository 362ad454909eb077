"""API keys, and the operators' accounts."""
