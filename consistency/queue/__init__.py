"""Which run is next and which worker has it: stopping, claiming, recovery and live events."""
