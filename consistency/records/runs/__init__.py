"""A run's model and row, what the run is asked to do, and what came of it."""
