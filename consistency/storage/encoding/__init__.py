"""The stored form of checkpoints and their values. Nothing here reads or writes a store."""
