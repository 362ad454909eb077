"""The checkpointer and its storage format."""
