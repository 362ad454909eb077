"""Runs: the model, the spec, the outcome, and every statement that writes a run."""
