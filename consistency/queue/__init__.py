"""Which run is next and who has it: run status, claims, workers, recovery and live events."""
