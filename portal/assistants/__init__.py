"""Assistants: a graph together with saved, versioned settings."""
