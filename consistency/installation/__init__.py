"""Which database this is, and whether it has gone back in time or is a restored copy."""
