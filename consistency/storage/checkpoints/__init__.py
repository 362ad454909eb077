"""Reading, writing and deleting checkpoints in Postgres."""
