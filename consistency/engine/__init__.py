"""Running a claimed run on a worker: attempts, the run's checkpointer, and its stream events."""
